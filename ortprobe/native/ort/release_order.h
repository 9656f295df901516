/* Handles that need others to outlive them, as cdefs/lifetimes.tsv lists.
 *
 * An early release is reported when the dependent handle is next used or released, and only if the heap hooks
 * saw the needed one really end. */
#pragma once

#include "calls/call_context.h"

void order_link(word dependent, word needed);
/* What options need, the session or copy made from them needs too. */
void order_inherit(word heir, word options);
/* A session is about to be made from these options. */
void order_check_options(call *c, word options);

void order_check(call *c, const handle_record *dependent, bool releasing);
void order_drop(const handle_record *dependent);
void order_break(u32 needed_serial, u32 by);

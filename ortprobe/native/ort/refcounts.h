/* Counted handles, such as OrtEnv: one address, and a record for each reference to it. */
#pragma once

#include "calls/call_context.h"

void references_add(call *c, u8 type, u64 key);
void references_drop(call *c, u64 key);

/* In a forked child. */
void references_restart(void);

/* The keys of vendor handles in the ledger, and the ways to end them.
 *
 * From the top, a key is KEY_VENDOR, the type (small integers are handles too), the scope, and the handle's 48 bits.
 * The scope numbers the CUDA context whose end is also the handle's. A destroy function does not say which context
 * its handle came from, so each scope that is in use is tried: one or two in most programs. */
#pragma once

#include "base/base.h"

enum { NO_SCOPE = 0, SCOPE_COUNT = 64 };

/* The key for a handle that has just been made. */
u64 vendor_new_key(u8 type, u8 scope, word handle);
/* The key of a counted handle, which has no scope. */
u64 vendor_key(u8 type, word handle);

void vendor_end(u8 type, word handle);
void vendor_end_range(u8 type, word start, word length);
void vendor_end_scope(u8 scope);

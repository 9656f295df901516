/* Turns the current stack into a site. After the first time that is an unwind and one look-up, with no lock. */
#pragma once

#include "arch.h"
#include "log.h"

/* Deep enough to get from an unoptimised std::vector or Ort:: wrapper to the user's code. */
enum { RESOURCE_FRAMES = 16, CALL_FRAMES = 24 };

/* `key` has no frames yet; `from` is NULL for a site that has none. Returns 0 if the ledger is full, and
 * for heap, anonymous mappings and threads that are Python's own. */
u32 site_for(const site_key *key, const caller *from);

/* A return address as the ledger stores it: the module, and an offset inside the call instruction. */
u64 site_frame(word pc);

/* Call when code was unloaded: the same addresses may now mean something else. */
void sites_forget_addresses(void);

/* Counts one misuse. `made_at` is the handle's site, or 0; `offender` and `other` are sites too. */
void site_misuse(u8 kind, u8 type, u32 made_at, u32 offender, u32 other, u16 traits);

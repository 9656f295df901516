/* Remembers, per site, what was given back late and by which call: the evidence for growth and `held_until`. */
#pragma once

#include "calls/call_context.h"

/* A resource is late once it has outlived an iteration, or a few repetitions of the call that made it. */
INLINE bool is_prompt(const site *s, u32 epoch, u32 tick) {
    u32 now = LOAD(site_at(s->clock)->ticks);
    return now - tick <= 1 + now / 64 && epoch == LOAD(ledger->epoch) && LOAD(s->late.at) != now;
}

/* Call for every resource that ends. `maker` is a thread's number, or 0 if that is not known. */
void late_note(u32 site, u32 epoch, u32 tick, u64 bytes, u8 maker);

/* The same for a heap block, on the hot path. A pile released from the top is short of its newest 64th. */
INLINE void late_note_block(u32 id, u32 epoch, u32 tick, u64 bytes) {
    if (UNLIKELY(!is_prompt(site_at(id), epoch, tick))) late_note(id, epoch, tick, bytes, 0);
}

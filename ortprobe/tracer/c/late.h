/* Remembers, per site, what was given back late and by which call: the evidence for growth and `held_until`. */
#pragma once

#include "calls.h"

void late_record(u32 site, u32 epoch, u32 tick, u64 bytes);

/* Call for every resource that ends. */
INLINE void late_note(u32 id, u32 epoch, u32 tick, u64 bytes) {
    /* By far the commonest case: it ends in the call that made it. */
    call *c = self.call;
    if (c && c->tick == tick && c->site && key_of(id)->call == c->site) return;
    late_record(id, epoch, tick, bytes);
}

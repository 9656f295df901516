#include "late.h"

static void begin_batch(late_batch *batch, u32 now) {
    batch->rises = batch->bytes > batch->earlier_bytes && batch->rises < UINT16_MAX ? batch->rises + 1 : 0;
    batch->batches += batch->batches < UINT16_MAX;
    batch->earlier_bytes = batch->bytes;
    batch->bytes = batch->births = batch->count = 0;
    /* is_prompt() reads this one without the lock. */
    STORE(batch->at, now);
}

/* `newest` was set aside just before, or is NULL. */
static __attribute__((noinline)) void add_to_batch(site *s, u32 now, u32 tick, u64 bytes, prompt_batch *newest) {
    u32 occasion = call_occasion();
    spin_lock(&s->late_lock);
    late_batch *batch = &s->late;
    if (batch->at != now || !batch->count) begin_batch(batch, now);
    batch->count += 1 + (newest ? newest->count : 0);
    batch->bytes += bytes + (newest ? newest->bytes : 0);
    batch->births |= (u64)1 << (tick ? ((u64)tick * 64 - 1) / now : 0) | (u64)(newest != NULL) << 63;
    batch->freed_by = occasion;
    spin_unlock(&s->late_lock);
    if (newest) newest->site = 0;
}

void late_note(u32 id, u32 epoch, u32 tick, u64 bytes) {
    const call *c = self.call;
    if (c && c->dated && c->tick == tick && key_of(id)->call == c->site) return;
    site *s = site_at(id);
    u32 now = LOAD(site_at(s->clock)->ticks);
    if (tick > now) tick = now;
    prompt_batch *prompt = self.scratch ? &self.scratch->prompt[id % LENGTH(self.scratch->prompt)] : NULL;
    bool joins = prompt && prompt->site == id && prompt->at == now;
    /* What is not late leaves the site unwritten, so threads do not meet here. It is set aside in case it turns out
     * to be the newest of a pile that is being released from the top. */
    if (!is_prompt(s, epoch, tick)) add_to_batch(s, now, tick, bytes, joins ? prompt : NULL);
    else if (prompt)
        *prompt = (prompt_batch){id, now, joins ? prompt->count + 1 : 1, bytes + (joins ? prompt->bytes : 0)};
}

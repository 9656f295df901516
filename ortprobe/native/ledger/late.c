#include "ledger/late.h"

enum { LONG_RUN = 64 };

/* A buffer that outgrows itself is replaced in the function that made it, or in some other kind of run. What a
 * release function gives back is a series of objects, whose sizes may rise by chance. An arena is measured on any
 * occasion. */
static bool is_replacing(u32 id) {
    const call *c = call_outermost();
    u32 made_in = key_of(site_at(id)->clock)->function;
    return !made_in || !c || c->function == made_in || c->shares || key_of(id)->kind == SITE_ARENA;
}

static void begin_batch(u32 id, u32 now) {
    late_batch *batch = &site_at(id)->late;
    bool rose = batch->bytes > batch->earlier_bytes && batch->replaced;
    batch->rises = rose && batch->rises < UINT16_MAX ? batch->rises + 1 : 0;
    batch->batches += batch->batches < UINT16_MAX;
    batch->earlier_bytes = batch->bytes;
    if (__builtin_add_overflow(batch->count_before, batch->count, &batch->count_before))
        batch->count_before = UINT32_MAX;
    batch->bytes = batch->births = batch->births_of_one = batch->count = batch->maker = 0;
    /* is_prompt() reads this one without the lock. */
    STORE(batch->at, now);
}

/* `newest` was set aside just before, or is NULL. */
static __attribute__((noinline)) void add_to_batch(u32 id, u32 now, u32 tick, u64 bytes, u8 maker,
                                                   prompt_batch *newest) {
    site *s = site_at(id);
    u32 occasion = call_occasion();
    if (newest) newest->site = 0;
    /* Ahead of a pile that goes oldest first, a single one is the last call's own. */
    if (newest && newest->count == 1 && tick <= now / 8) newest = NULL;
    spin_lock(&s->late_lock);
    late_batch *batch = &s->late;
    if (batch->at != now || !batch->count) begin_batch(id, now);
    batch->count += 1 + (newest ? newest->count : 0);
    batch->bytes += bytes + (newest ? newest->bytes : 0);
    u64 period = (u64)1 << (tick ? ((u64)tick * 64 - 1) / now : 0);
    batch->births |= period | (u64)(newest != NULL) << 63;
    if (!batch->maker) batch->maker = maker;
    if (maker && maker == batch->maker) batch->births_of_one |= period;
    batch->replaced = is_replacing(id);
    batch->freed_by = occasion;
    spin_unlock(&s->late_lock);
    /* All that ends joins the batch until the clock moves, so the next call must move it. */
    calls_make_due(s->clock);
}

void late_note(u32 id, u32 epoch, u32 tick, u64 bytes, u8 maker) {
    const call *c = self.call;
    if (c && c->dated && c->tick == tick && key_of(id)->call == c->site) return;
    site *s = site_at(id);
    u32 now = LOAD(site_at(s->clock)->ticks);
    if (tick > now) tick = now;
    prompt_batch *prompt = self.scratch ? &self.scratch->prompt[id % LENGTH(self.scratch->prompt)] : NULL;
    u32 own_now = prompt ? now + calls_owed(s->clock) : now;
    bool joins = prompt && prompt->site == id && prompt->at == own_now;
    /* What is not late leaves the site unwritten, so threads do not meet here. It is set aside in case it turns out
     * to be the newest of a pile that is being released from the top. A thread may hold nothing older, so a long
     * run of them is not kept waiting. */
    bool many = joins && prompt->count + 1 >= LONG_RUN;
    if (many || !is_prompt(s, epoch, tick)) add_to_batch(id, now, tick, bytes, maker, joins ? prompt : NULL);
    else if (prompt)
        *prompt = (prompt_batch){id, own_now, joins ? prompt->count + 1 : 1, bytes + (joins ? prompt->bytes : 0)};
}

/* Turns the current stack into a site, with no lock after the first time.
 *
 * A thread that is where it has been before only reads the return addresses again, which is far cheaper than
 * finding them. Failing that it unwinds, and looks the result up in a cache that all threads share. */
#pragma once

#include "ledger/intern.h"
#include "ledger/thread.h"

/* `key` has no frames yet; `from` is NULL for a site that has none. Returns 0 if the ledger is full, and
 * for heap, anonymous mappings and threads that are Python's own. */
u32 site_for(const site_key *key, const caller *from);
/* The same, but 0 for a stack that is new. */
u32 site_if_known(const site_key *key, const caller *from);

extern u64 site_salt;

/* The two ids and `more` stand for the key. Ids use bits 40 and up, so they collide only with addresses 1 TB apart. */
INLINE u64 site_tag(const caller *from, u32 in_call, u32 function, u64 more) {
    u64 place = (from->pc ^ (u64)in_call << OFFSET_BITS) + LOAD(site_salt);
    unsigned __int128 product = (unsigned __int128)place * ((word)from ^ (u64)function << OFFSET_BITS);
    return ((u64)product ^ (u64)(product >> 64)) + more;
}

/* In order, so that each read is of a frame that the one before vouches for. */
INLINE __attribute__((no_sanitize("address", "thread"))) bool stack_matches(const known_stack *known,
                                                                            const caller *from) {
#pragma GCC unroll 20
    for (size_t i = 0; i < CALL_FRAMES - 1; i++) {
        size_t place = known->places[i];
        if (UNLIKELY(!place)) break;
        if (UNLIKELY((u32)((const word *)from)[place] != known->pcs[i])) return false;
    }
    return true;
}

INLINE const known_stack *stack_follows(thread_scratch *scratch, u32 index) {
    scratch->latest = index;
    scratch->expected = scratch->stacks[index].next;
    __builtin_prefetch(&scratch->stacks[scratch->expected]);
    return &scratch->stacks[index];
}

const known_stack *site_recall_unexpected(u64 tag, const caller *from);

/* Code that runs again has its stacks in the same order, so the processor need not wait for the tag to start on one. */
INLINE const known_stack *site_recall(u64 tag, const caller *from) {
    thread_scratch *scratch = self.scratch;
    if (UNLIKELY(!scratch)) return NULL;
    u32 index = scratch->expected;
    const known_stack *known = &scratch->stacks[index];
    ADDRESS_ONCE(known);
    if (LIKELY(known->tag == tag && stack_matches(known, from))) return stack_follows(scratch, index);
    return site_recall_unexpected(tag, from);
}

/* As site_for(), and site_recall() will know it next time unless `tag` is 0. */
u32 site_learn(const site_key *key, const caller *from, u64 tag);

/* A return address as the ledger stores it: the module, and an offset inside the call instruction. */
u64 site_frame(word pc);

/* Call when code was unloaded: the same addresses may now mean something else. */
void sites_forget_addresses(void);

/* Counts one misuse. `made_at` is the handle's site, or 0; `offender` and `other` are sites too. */
void site_misuse(u8 kind, u8 type, u32 made_at, u32 offender, u32 other, u16 traits);

/* The API calls in progress, and the clocks that date what they make.
 *
 * Each outermost call site counts its calls, and so does each thread. A resource's tick says which call made it. */
#pragma once

#include "calls/sampler.h"
#include "calls/stack_cache.h"
#include "calls/valgrind.h"
#include "ledger/thread.h"

typedef struct call {
    struct call *outer;
    const caller *from;
    word released; /* a handle whose block is about to be freed, as its record says already */
    u32 function, runtime, subject, place;
    u32 site; /* 0 until something needs it: most calls make nothing */
    u32 tick;
    u16 traits;
    bool dated;
    bool releases;    /* it gives something back, which is no work: the clock of the samples stands still */
    bool shares;      /* ORT's threads may work for it */
    bool made_inside; /* a nested call made a handle */
} call;

/* Returns a text, plus PLACE_HELPER for ortprobe's own helpers; or PLACE_INTERRUPTED. */
typedef u32 (*python_stack_finder)(void);
enum { PLACE_HELPER = 1 << 30, PLACE_INTERRUPTED = 1 << 29 };
extern python_stack_finder find_python_stack;
/* If it is set, it runs at each call that Python makes through cffi or ctypes. */
extern void (*note_ffi_call)(void);
/* From now on, a call that has no Python frames gets the text that `finder` returns. */
void calls_ask_for_places(u32 (*finder)(const call *));

/* Catches up with libraries that a thread has loaded. */
extern void (*calls_update_libraries)(void);

void calls_start(bool watching);

/* The caller fills in `from`, `function` and `runtime`, and declares the call with ON_LEAVING(call_leave). */
INLINE void call_enter(call *c, bool from_python);
INLINE void call_leave(call *c);
/* Lets ORT's threads book their work to this call. */
void call_share(call *c);

/* A thread adds its ticks in batches, so that threads do not fight over a counter. A batch is at most one for every
 * EXACT_TICKS calls so far, or the clock of the samples would stand still while many threads fill theirs. */
enum { EXACT_TICKS = 1 << 13, LARGEST_BATCH = 128 };

/* A thread's batches. The two clocks that every call moves have one each, and other sites share the rest. */
enum { BATCH_ANY_CALL, BATCH_ANY_RELEASE, FIRST_SHARED_BATCH };

u32 calls_flush_count(u32 id, u32 batch);

INLINE u32 calls_tick_in(u32 id, u32 batch) {
    if (UNLIKELY(!self.slot)) return calls_flush_count(id, batch);
    pending_ticks *pending = &self.slot->pending[batch];
    if (UNLIKELY(pending->site != id || pending->ticks >= self.slot->batch)) return calls_flush_count(id, batch);
    pending->ticks++;
    return LOAD(site_at(id)->ticks);
}

/* Adds one to a site's ticks, and returns about how many it has. */
INLINE u32 calls_tick(u32 id) {
    u64 shared = LENGTH(self.slot->pending) - FIRST_SHARED_BATCH;
    return calls_tick_in(id, FIRST_SHARED_BATCH + (u32)(id * 0x9e3779b1u * shared >> 32));
}

/* The call's site, for naming it in a report. */
u32 call_make_site(call *c);
INLINE u32 call_site(call *c) { return c->site ? c->site : call_make_site(c); }

/* The same for a call that makes something, which is what moves its clock. */
void call_date(call *c);
INLINE creation call_creation(call *c) {
    if (UNLIKELY(!c->dated)) call_date(c);
    return (creation){c->site, c->tick};
}

creation calls_outside(void);
/* The call that this thread works for: its own, or on ORT's threads the latest one shared. */
INLINE creation call_current(void) { return LIKELY(self.call) ? call_creation(self.call) : calls_outside(); }

void calls_note_unmodelled(u32 function);

/* The site of the handles of one type that a call makes. */
creation handles_creation(creation of_call, u8 type);

/* The site of a resource other than a handle, made at `from` in the current call. */
u32 calls_learn_site(u8 kind, u32 function, u16 traits, u32 in_call, const caller *from, u64 tag);

INLINE u64 resource_tag(u8 kind, u32 function, u16 traits, u32 in_call, const caller *from) {
    return site_tag(from, in_call, function, (u64)traits << 8 | kind);
}

/* As creation_here(), if this thread has been here before in a call that has made something. Otherwise the site is 0.
 */
INLINE creation creation_from_cache(u8 kind, u32 function, const caller *from) {
    const call *c = self.call;
    /* Read apart: one wide read of both flags would wait for the write to their neighbour. */
    if (UNLIKELY(!c || !c->dated || LOAD(self.initialising) || LOAD(self.arena))) return (creation){0};
    const known_stack *known = site_recall(resource_tag(kind, function, 0, c->site, from), from);
    return (creation){LIKELY(known) ? known->site : 0, c->tick};
}

INLINE creation creation_here(u8 kind, u32 function, u16 traits, const caller *from) {
    creation now = call_current();
    if (UNLIKELY(self.initialising))
        return (creation){calls_learn_site(kind, function, traits | TRAIT_ONCE, now.site, from, 0), now.tick};
    u64 tag = resource_tag(kind, function, traits, now.site, from);
    const known_stack *known = site_recall(tag, from);
    now.site = LIKELY(known) ? known->site : calls_learn_site(kind, function, traits, now.site, from, tag);
    return now;
}

/* Whether this thread's memory is ORT's business, whichever library asks for it. */
INLINE bool working_for_runtime(void) { return self.call || self.pooled; }

extern bool watching;

void calls_prepare(call *c, bool from_python);

INLINE void call_enter(call *c, bool from_python) {
    if (UNLIKELY(LOAD(find_python_stack) || !self.enrolled || self.loaded || self.in_statics || valgrind_listens))
        calls_prepare(c, from_python);
    c->outer = self.call;
    self.call = c;
    if (UNLIKELY(c->outer)) return;
    thread_slot *slot = self.slot;
    if (LIKELY(slot)) {
        STORE(slot->function, c->function);
        if (!c->releases) STORE(slot->clock, (slot->clock & ~(u32)TICK_MASK) | ((slot->clock + 1) & TICK_MASK));
    }
    self.releasing = 0;
    if (c->releases) calls_tick_in(ledger->any_release, BATCH_ANY_RELEASE);
    else sampler_check(calls_tick_in(ledger->any_call, BATCH_ANY_CALL));
}

INLINE void call_leave(call *c) {
    if (UNLIKELY(self.loaded)) calls_update_libraries();
    self.call = c->outer;
    if (UNLIKELY(c->outer)) return;
    if (LIKELY(self.slot)) STORE(self.slot->function, 0);
    if (UNLIKELY(valgrind_listens)) valgrind_leave();
}

/* What the tracer knows about the current thread. */
#pragma once

#include "arch/arch.h"
#include "ledger/storage.h"

struct call;
struct current_run;
struct running_node;
struct tally;

/* When and where a resource was made. */
typedef struct {
    u32 site, tick;
} creation;

/* A handle that was found in order, good for as long as its shard has not changed. */
typedef struct {
    u64 key;
    u32 version, origin;
    u16 traits;
    u8 type;
    bool may_be_needed;
} checked_handle;

/* Deep enough to get from an unoptimised std::vector or Ort:: wrapper to the user's code. */
enum { RESOURCE_FRAMES = 14, CALL_FRAMES = 20 };
/* Stacks that differ only in their outer frames have one tag, as the kernels that call one allocator do. A set of the
 * cache must hold them all, or each run would unwind them again. */
enum { STACK_SET_BITS = 8, STACK_WAYS = 8 };

/* A stack that this thread has had: where its return addresses beyond the first lay, and their low halves. */
typedef struct {
    u64 tag;
    u32 site;
    u16 next;                    /* the index of the stack that came after it last time */
    u16 places[CALL_FRAMES - 1]; /* ends with 0, unless it is full */
    u32 pcs[CALL_FRAMES - 1];
} known_stack;

/* Caches that belong to one thread at a time, and so need no lock. */
typedef struct {
    known_stack stacks[STACK_WAYS << STACK_SET_BITS];
    u32 latest, expected; /* indices of stacks */

    checked_handle checked[16];
    u64 ticked[512]; /* a bit for each site whose ticks it has added to */
    u8 turn;         /* which stack of a set to replace */
} thread_scratch;

typedef struct {
    struct call *call; /* the innermost API call in progress */
    thread_slot *slot; /* NULL before the first API call, and beyond MAX_THREADS */
    thread_scratch *scratch;
    struct tally *tally; /* of the innermost load or run in progress */
    word freeing;     /* the block that `operator delete` is passing on to `free` */
    word arena;       /* the one whose Alloc or Free it is inside */
    u64 freed;        /* bytes, since it last looked for a peak */
    u64 dice;         /* for sampling the application's memory */
    u32 releasing;    /* the site of the handle that the outermost call is releasing */
    u32 started_by;   /* if it is pooled: the origin of the call that started it */
    u8 busy;          /* inside the tracer: hooks pass through */
    u8 in_statics;    /* how many statics it is initialising */
    u8 initialising;  /* which of those is the outermost of ORT's own, or 0 */
    bool allocating;  /* inside `operator new`, whose `malloc` is the same block */
    bool pooled;      /* started by ORT */
    bool in_vendor_call;
    bool collecting; /* inside a garbage collector */
    bool loaded;     /* has called dlopen since its last scan */
    u8 unloading;    /* how many calls of dlclose it is in */
    bool enrolled;
    struct running_node *node; /* the innermost graph node in progress */
    struct current_run *run;   /* the innermost run in progress, under `watch` */
} thread_state;

/* Initial-exec: the general model can allocate on first use, inside the malloc hook. */
extern __thread thread_state self __attribute__((tls_model("initial-exec")));

INLINE bool recording(void) { return LIKELY(LOAD(gate.open) && !self.busy); }

INLINE void leave_tracer(UNUSED const u8 *mark) { self.busy--; }
#define INSIDE_TRACER ON_LEAVING(leave_tracer) UNUSED const u8 inside_tracer = ++self.busy

enum { TICK_MASK = (1 << TICK_BITS) - 1 };

/* The time of the thread that made a resource with this tick. */
INLINE u32 thread_clock(u32 tick) {
    u32 number = tick >> TICK_BITS;
    if (number) return LOAD(ledger->threads[number - 1].clock);
    return LOAD(((site *)entry_at(ledger->any_call))->ticks) & TICK_MASK;
}

/* The tick of what this thread makes now. */
INLINE u32 thread_tick(void) { return LIKELY(self.slot) ? self.slot->clock : thread_clock(0); }

void threads_start(void);
void thread_enrol(void);
void thread_restart(void);

/* The ledger's format. ortprobe/tracer/layout.py mirrors it, and a test compares the two.
 *
 * A header, then an append-only log of texts, modules and sites, then the tables' shards. Everything is
 * written so that a process killed at any instruction leaves a readable ledger. */
#pragma once

#include "ledger/spinlock.h"

#define LEDGER_MAGIC 0x316567646c74726fu /* "ortldge1" */

enum {
    SHARDS = 256,
    YOUNG_BLOCKS = 128,
    MAX_TYPES = 256,
    MAX_THREADS = 512,
    MAX_RUNTIMES = 32,
    MAX_FRAMES = 32,
    LOG_UNIT = 16,     /* an id is an offset from the header, in these units */
    LOG_END = 1 << 28, /* so that an id fits in 24 bits */
    OFFSET_BITS = 40,  /* a frame is a module's id above an offset of this many bits */
};

enum { ENTRY_TEXT = 1, ENTRY_MODULE, ENTRY_SITE };

/* Followed by `state_size` bytes that may change, then `key_size` bytes that identify the entry. */
typedef struct {
    u16 type, state_size;
    u32 key_size;
} log_entry;

enum {
    MODULE_SYSTEM = 1,      /* the C and C++ runtimes and allocators */
    MODULE_INTERPRETER = 2, /* Python itself */
    MODULE_FFI = 4,         /* calls C on behalf of Python */
    MODULE_EXTENSION = 8,   /* a Python extension that ORT did not load */
    MODULE_RUNTIME = 16,    /* holds an ORT */
    MODULE_OWNED = 32,      /* ORT, or a library that ORT loads */
    MODULE_VENDOR = 64,     /* defines the create function of a pair */
    MODULE_PROGRAM = 128,
};

enum {
    SITE_CALL = 1,
    SITE_HANDLE,
    SITE_HEAP,
    SITE_ARENA,
    SITE_MAPPING,
    SITE_FD,
    SITE_THREAD,
    SITE_LIBRARY,
    SITE_FREE,
    SITE_DOUBLE_RELEASE,
    SITE_WRONG_RELEASE,
    SITE_BORROWED_RELEASE,
    SITE_USE_AFTER_RELEASE,
    SITE_RELEASE_ORDER,
    SITE_MISMATCHED_FREE,
};

enum {
    TRAIT_PROFILING = 1,       /* of session options, and of the sessions made from them */
    TRAIT_NO_MEM_PATTERN = 2,  /* the same */
    TRAIT_MUTATES = 4,         /* of a call: it may change its subject */
    TRAIT_HELPER = 8,          /* of a call: made by one of ortprobe's own context managers */
    TRAIT_HARMLESS = 16,       /* of a misuse */
    TRAIT_UNLESS_PYTHONS = 32, /* of a resource: not recorded if Python asked for it */
    TRAIT_DEFERRED = 64,       /* of compile options: `size` is where the output buffer will be written */
    TRAIT_HAS_RUN = 128,       /* of a session */
    TRAIT_ONCE = 256,          /* of a resource: made while a static was being initialised */
    TRAIT_LENT = 512,          /* of a misuse: the handle was borrowed */
};

/* The latest batch of a site's resources to be given back after their call had been repeated. */
typedef struct {
    u64 bytes, earlier_bytes;
    u64 births;        /* bit i: one was made in the i-th 64th of the calls so far */
    u64 births_of_one; /* the same for the handles that `maker` made */
    u32 at;            /* the clock when the batch went */
    u32 count;
    u32 count_before; /* of all earlier batches */
    u32 freed_by;     /* a text */
    u16 rises;        /* how many batches in a row were larger than the one before */
    u16 batches;
    u8 maker;    /* a thread's number */
    u8 replaced; /* whether it went as a buffer does that is regrown */
    u8 unused[2];
} late_batch;

/* A place that makes resources or misuses them. A call's `call` is the call that it is nested in.
 * A misuse's `call` is the offending site and its `subject` the other one. */
typedef struct {
    u8 kind, depth;
    u16 traits;
    u32 function; /* a text */
    u32 type;     /* an index into `types` */
    u32 runtime;  /* a module: whose function this call is */
    u32 call;
    u32 subject; /* the `origin` of the call that made the handle which this call works on */
    u32 place;   /* a text: the Python stack */
    u32 owner;   /* a module: that of the innermost frame outside the C and C++ runtimes */
    u64 frames[];
} site_key;

typedef struct {
    log_entry entry;
    u32 ticks;  /* how many outermost calls, handles or misuses it has seen; thread slots may hold more */
    u32 clock;  /* the site whose ticks date this site's resources */
    u32 origin; /* of a call: the same function and stack, whatever the context */
    u32 last_handle_site;
    u32 previous;       /* links the sites of handles and misuses */
    u32 tickers;        /* how many thread slots have added to `ticks` */
    u32 active_at;      /* the count of all calls when `ticks` last rose by about a 16th */
    spinlock late_lock; /* one batch is several words */
    late_batch late;
} site; /* followed by its site_key */

/* Tables hold keys inverted, so that neither a leak checker nor reach.c takes them for references. */
enum { FAMILY_ANY, FAMILY_MALLOC, FAMILY_NEW, FAMILY_NEW_ARRAY };

typedef struct {
    u64 key;
    u64 packed; /* from the top: the site, whether it is a handle, its family, its size */
    u32 epoch, tick;
} block_record;

enum { BLOCK_FAMILY_SHIFT = 37, BLOCK_SITE_SHIFT = 40 };
#define BLOCK_IS_HANDLE ((u64)1 << 39)
#define BLOCK_LARGEST (((u64)1 << BLOCK_FAMILY_SHIFT) - 1)

enum { HANDLE_LIVE = 1, HANDLE_SHARED, HANDLE_BORROWED, HANDLE_GIVEN, HANDLE_RELEASED };
enum {
    HANDLE_BACKED = 1,   /* it is a heap block whose end will be seen */
    HANDLE_FREED = 2,    /* that end was seen */
    HANDLE_RETURNED = 4, /* a callback returned it to ORT */
    HANDLE_EXCUSED = 8,  /* it is left by a misuse that has been reported */
    HANDLE_NEEDED = 16,  /* other handles depend on it */
    HANDLE_STATIC = 32,  /* borrowed for the life of the process */
    HANDLE_LENT = 64,    /* it was borrowed until its block ended */
};

typedef struct {
    u64 key;
    u64 size : 48, traits : 16;
    u32 site, epoch, tick;
    u32 ended_by : 24; /* a call */
    u32 maker : 8;     /* the `number` of the thread that made it */
    u32 serial;        /* names it in order.c and references.c; 0 until needed */
    u8 type, state, flags, needs;
} handle_record;

/* An arena, mapping, descriptor, thread or library. The key is the site's kind above a number. */
typedef struct {
    u64 key, size;
    u64 extra; /* a descriptor's inode, a thread's flags, an arena's runtime */
    u32 site, epoch, tick;
    u32 step; /* by how much an arena rose last */
    char path[472];
} system_record;

typedef struct {
    u64 region; /* the slots' offset in the file in pages, above 32 bits of capacity: one atomic store */
    u64 weight; /* bytes, or live handles */
    void *slots;
    u32 capacity, count;
    spinlock lock; /* guards the rest. Shards split by address, so threads rarely meet */
    u32 version;   /* changes whenever a handle does */
    u8 padding[20];
} shard;

/* Added to a pending site, so that the thread's next tick is handed in at once. */
enum { PENDING_DUE = 1 << 24 };

typedef struct {
    u32 site, ticks;
} pending_ticks;

typedef struct {
    u32 taken;
    u32 function; /* a text: the outermost call in progress */
    pending_ticks pending[16];
    u8 padding[56];
} thread_slot;

typedef struct {
    u32 resource, release; /* texts */
} handle_type;

typedef struct {
    u32 module, version;
    u32 refusal; /* a text: why it is not hooked */
    u32 used;
} runtime_entry;

typedef struct {
    u64 calls, heap, recorded, resident;
} process_sample;

enum {
    STATUS_FULL = 1,
    STATUS_UNHOOKED = 2,
    STATUS_SANITIZER = 4,
    STATUS_EXITING = 8,
    STATUS_FINISHED = 16,
    STATUS_UNFOLLOWED = 32, /* an object's heap block was not found */
};

typedef struct {
    u64 magic;
    u32 pid, status;
    u32 log_used; /* in LOG_UNITs */
    u32 epoch;
    u32 any_call;   /* the site whose ticks count all outermost calls */
    u32 unmodelled; /* a text: the latest function called that has no rules */
    u32 unmodelled_calls;
    u32 last_counted; /* the newest site of handles or of a misuse */
    u32 crash_signal, crash_call, crash_depth;
    u32 full_because; /* an errno, or 0 for a stated limit */
    u32 unused[2];
    u64 crash_frames[MAX_FRAMES];
    char command[256];
    process_sample samples[32];
    runtime_entry runtimes[MAX_RUNTIMES];
    handle_type types[MAX_TYPES];
    /* A forked child starts with everything from here on cleared. */
    shard blocks[SHARDS], handles[SHARDS], links[SHARDS], system;
    thread_slot threads[MAX_THREADS];
    struct {
        block_record record;
        u64 padding;
    } young[SHARDS * YOUNG_BLOCKS];
} ledger_header;

/* The ledger's format, declared here alone: scripts/generate_layout.py writes Python's view of it.
 *
 * A header, then an append-only log of texts, modules, sites and samples, then the tables' shards. Everything is
 * written so that a process killed at any instruction leaves a readable ledger. */
#pragma once

#include "base/base.h"

#define LEDGER_MAGIC 0x326567646c74726f /* "ortldge2" */

enum {
    SHARDS = 256,
    YOUNG_BLOCKS = 128,
    MAX_TYPES = 256,
    MAX_THREADS = 512,
    MAX_RUNTIMES = 32,
    MAX_FUNCTIONS = 1024,
    MAX_FRAMES = 32,
    MOST_NODES = 16,   /* that are listed for one site */
    LOG_UNIT = 16,     /* an id is an offset from the header, in these units */
    LOG_END = 1 << 28, /* so that an id fits in 24 bits */
    OFFSET_BITS = 40,  /* a frame is a module's id above an offset of this many bits */
};

/* A resource has two dates. Its `epoch` is the time of the whole process. Its `tick` is the time of the thread that
 * made it: the number of its slot, counted from 1, above the number of calls that it had made. A thread with no slot
 * has the number 0, and the calls of all threads for its time. */
enum { TICK_BITS = 22 };

/* ENTRY_HOOKED is the name of a pair's function that some library has imported or looked up.
 * ENTRY_STACK says that a thread has made a call on some stack. */
enum { ENTRY_TEXT = 1, ENTRY_MODULE, ENTRY_SITE, ENTRY_SAMPLE, ENTRY_NODE, ENTRY_STOPPED, ENTRY_HOOKED, ENTRY_STACK };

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
    MODULE_OPERATORS = 256, /* a library of custom operators */
    MODULE_CLIENT = 512,    /* has called the API, and is neither owned nor a language's runtime */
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
    SITE_APPLICATION, /* see hooks/application.h */
    SITE_SHARED,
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
    TRAIT_PROFILED = 128,      /* of a session: its profiling was ended */
    TRAIT_ONCE = 256,          /* of a call or a resource: made while a static was being initialised */
    TRAIT_LENT = 512,          /* of a misuse: the handle was borrowed */
    TRAIT_ARENA = 1024,        /* of a block: an arena took it, as a region or for its own tables */
    TRAIT_REGION = 2048,       /* of a block: an arena hands out buffers from it */
    TRAIT_CLIENT = 8192,       /* of a heap block: a client took it outside any call, so it may be sampled */
    TRAIT_ADDRESS = 16384,     /* of a vendor's call and its handles: each is the address of a block of its size */
    TRAIT_DEVICE = 32768,      /* the same, and of an arena's buffer: it is memory on a device */
    TRAIT_PYTHON = 4096,       /* of a call: a method of the Python package, whose handles are Python objects */
};

/* A place that makes resources or misuses them. A call's `call` is the call that it is nested in.
 * A misuse's `call` is the offending site and its `subject` the other one. The `subject` of heap that one of ORT's
 * threads takes is the origin of the call that started that thread. */
typedef struct {
    u8 kind, depth;
    u16 traits;
    u32 function; /* a text */
    u32 type;     /* an index into `types` */
    u32 runtime;  /* a module: whose function this call is */
    u32 call;
    u32 subject; /* the `origin` of the call that made the handle which this call works on. Of a run: a session's key */
    u32 place;   /* a text: the Python stack */
    u32 owner;   /* a module: that of the innermost frame outside the C and C++ runtimes */
    u64 frames[];
} site_key;

/* See moments.h. */
enum { MOMENT_READY, MOMENT_PEAK, MOMENTS };

/* Of an application's block of this size, only the resident pages count. One that is so many times the whole process
 * is a reservation, and takes too long to look at. */
enum { MEASURED_BLOCK = 4 << 20, RESERVATION = 4 };

typedef struct {
    u32 count, kilobytes;
} noted_amount;

/* The `live_bytes` of a run's call are what its runs in progress have in use. */
typedef struct {
    log_entry entry;
    noted_amount noted[MOMENTS];
    u32 ticks;  /* how many outermost calls, handles or misuses it has seen; thread slots may hold more */
    u32 clock;  /* the site whose ticks date this site's resources */
    u32 origin; /* of a call: the same function and stack, whatever the context */
    u32 last_handle_site;
    u32 previous; /* links the sites of handles and misuses */
    u16 tickers;  /* how many thread slots have added to `ticks` */
    u16 fibers;   /* of a call: on how many stacks it was made, beyond one for each thread */
    u64 lock;     /* guards the rest, which is what series.h counts */
    u64 live_bytes, peak_bytes, sampled_bytes, highest_sample;
    u32 live_count, peak_count, sampled_count;
    u32 longest_life, sampled_life; /* of a resource that has ended, in calls of the thread that made it */
    u32 freed, collected;           /* how many have ended, and how many of those inside a garbage collector */
    u32 finalized, unused;          /* of handles, counted or not: how many a collector released. It is atomic */
    u32 next_changed;               /* links the sites that changed since the last sample; 0 if this one did not */
    u32 eager_until;                /* the epoch up to which new resources are counted at once */
    u32 freed_by;                   /* a text: the API function in progress at the latest free; or FREED_AT_EXIT */
    u32 freed_with; /* the site of the handle whose release has freed most, as far as one counter can tell */
    u32 votes;      /* that counter: see series.c */
    u32 nodes;      /* the newest of the graph nodes that it was used in, which the lock does not guard */
    u16 node_count, outside_nodes; /* the second: it was also used outside any node, or in an unknown one */
} site;                            /* followed by its site_key */

enum { FREED_AT_EXIT = 1 };

/* A graph node in which a site was used, last in `epoch`. */
typedef struct {
    u64 hash;
    u32 name, op_type; /* texts */
    u32 previous, epoch;
} node_use;

/* Where a thread stood when its process ran out of time. */
typedef struct {
    u32 previous, thread;
    u32 call, node;
    u32 depth, unused;
    u64 frames[MAX_FRAMES];
} stopped_thread;

/* The live amounts of the sites that changed. A large sample takes several entries with the same `calls`. */
typedef struct {
    u64 calls;
    u32 previous, epoch;
} sample_head; /* followed by rows */

typedef struct {
    u32 site, count;
    u64 bytes;
    u32 longest_life, unused;
} sample_row;

/* Tables hold keys inverted, so that no scan for pointers takes them for references. */
enum { FAMILY_ANY, FAMILY_MALLOC, FAMILY_NEW, FAMILY_NEW_ARRAY };

typedef struct {
    u64 key;
    u64 packed; /* from the top: the site, whether it is a handle, its family, its size */
    u32 epoch, tick;
} block_record;

enum { BLOCK_FAMILY_SHIFT = 37, BLOCK_SITE_SHIFT = 40 };
#define BLOCK_IS_HANDLE 0x8000000000
#define BLOCK_LARGEST 0xfffffffff
/* A sampled block stands for 2 to the power of its level, which takes the place of its size's highest bits. */
#define BLOCK_IS_SAMPLED 0x1000000000
enum { BLOCK_LEVEL_SHIFT = 31 };

/* A handle's key is its address, or one of these tags above a number. */
#define KEY_VENDOR 0x4000000000000000u
#define KEY_ORPHAN 0x8000000000000000u
#define KEY_REFERENCE 0xc000000000000000u
enum { VENDOR_HANDLE_BITS = 48 }; /* the lowest of its key */

enum { HANDLE_LIVE = 1, HANDLE_SHARED, HANDLE_BORROWED, HANDLE_GIVEN, HANDLE_RELEASED };
enum {
    HANDLE_BACKED = 1,    /* it is a heap block whose end will be seen */
    HANDLE_FREED = 2,     /* that end was seen */
    HANDLE_RETURNED = 4,  /* a callback returned it to ORT */
    HANDLE_EXCUSED = 8,   /* it is left by a misuse that has been reported */
    HANDLE_NEEDED = 16,   /* other handles depend on it */
    HANDLE_STATIC = 32,   /* borrowed for the life of the process */
    HANDLE_LENT = 64,     /* it was borrowed until its block ended */
    HANDLE_COUNTED = 128, /* it is in its site's live amount */
};

typedef struct {
    u64 key;
    u64 size;
    u32 site, epoch, tick;
    u32 ended_by; /* a call */
    u32 serial;   /* names it in release_order.c and refcounts.c; 0 until needed */
    u16 traits;
    u8 type, state, flags, needs;
    u16 model;      /* of a session: a hash of its model's path or length */
    u8 at_shutdown; /* it was released as the process shut down */
    u8 model_number; /* of a session: see session_record */
    u8 unused[2];
} handle_record;

/* A mapping, descriptor, thread, library or arena region. The key is the site's kind above a number. */
typedef struct {
    u64 key, size;
    u64 extra; /* a descriptor's inode, a mapping's offset in its file, a thread's flags, a region's arena */
    u32 site, epoch, tick;
    u32 serial; /* of a region: it is higher for a later one */
    char path[472];
} system_record;

enum { SYSTEM_KIND_SHIFT = 56 };

/* Which of a session's arenas have given a region back. */
enum { SHRANK_ON_HOST = 1, SHRANK_ON_DEVICE = 2 };

/* A stack's models are numbered from 1. The last number stands for all further ones. */
enum { MODEL_SHIFT = 24, MOST_MODELS = 16 };

/* The sessions that one stack makes from one model: see ort/sessions.h, and ledger/tally.h for the amounts. The key is
 * the model's number above the origin of the call that makes them. With an origin of 0, it has the runs of a session
 * from before a fork or an attach, whose address is its `identity`. */
typedef struct {
    u64 key;
    u64 identity, model_size; /* the size is that of its file or its bytes */
    u32 path;                 /* a text */
    u32 bytes_site;           /* of the block in which the caller has the model */
    u32 several_models;
    u32 made, alive, most_alive, noted_alive[MOMENTS], unused;

    /* Of all their loads together, and then of the first alone. `left_free` is after the latest that added one. */
    u32 threads;
    u64 taken, pools;
    u64 mapped, freed, left_free, folded, largest_folded;

    u64 runs, together, pattern;
    u64 node_bytes, node_need; /* the most that one node took, and what that run needed */
    u32 node;                  /* an ENTRY_NODE */
    u32 distinct_shapes, most_runs, shrank;
    u32 needs[36]; /* how many runs needed each power of two */
    u64 largest_need, largest_elements;
    u32 largest_run;         /* a call */
    char largest_input[332]; /* a line for each: the dimensions, a tab, the name */
} session_record;

typedef struct {
    u64 region; /* the slots' offset in the file in pages, above 32 bits of capacity: one atomic store */
    u64 weight; /* bytes, or live handles */
    void *slots;
    u32 capacity, count;
    u64 lock;      /* guards the rest. Shards split by address, so threads rarely meet */
    u32 version;   /* changes whenever a handle does */
    u32 uncounted; /* not 0 if it may hold live handles that are not counted, or young blocks */
    u32 pages;     /* how many pages of 4 KiB the slots take */
    u8 padding[12];
} shard;

/* A run in progress: see ort/runs.h. */
typedef struct {
    u32 taken;
    u32 call; /* 0 unless the rest is valid */
    u64 inputs_hash;
    u64 bytes, pattern; /* the most that it has had in use, and how much of that is a memory pattern */
    u64 refused;        /* the size of a block that it was refused */
    u32 model;          /* a text: its path */
    char op_type[36];   /* empty if it is in no known node */
    char node[176];
    char inputs[512]; /* a line for each: the dimensions, a tab, the name */
} run_record;

enum { MOST_RUNS = 128, COPIED_ENTRIES = 64 };

/* See run_file.h. `entries` are those of the log with these `ids`, one after another. */
typedef struct {
    run_record run;
    u32 ids[COPIED_ENTRIES];
    u8 entries[15360];
} run_copy;

typedef struct {
    u32 site, ticks;
} pending_ticks;

enum { SCRATCH_BYTES = 272 << 10 };

typedef struct {
    u32 taken;
    u32 function; /* a text: the outermost call in progress */
    u32 clock;    /* the tick of its latest outermost call that was no release */
    u32 making;   /* the tick of its latest call that made something, or 0 */
    u32 batch;    /* how many ticks it may have pending for one site */
    pending_ticks pending[16];
    u8 padding[36];
    u64 scratch; /* the address of the caches that go with the slot */
} thread_slot;

typedef struct {
    u32 resource, release; /* texts */
} handle_type;

typedef struct {
    u32 module, version;
    u32 refusal; /* a text: why it is not hooked */
    u32 used;
} runtime_entry;

/* The process at one moment. `resident` is 0 if it was not noted. `shared` is files and shared memory. */
typedef struct {
    u64 resident, shared, ledger_bytes;
    u64 malloc_free; /* only when a session is ready */
    u64 loads;
} moment;

typedef struct {
    block_record record;
    u64 padding;
} young_block;

enum {
    STATUS_FULL = 1, /* new resources may go unrecorded; frees are still followed */
    STATUS_UNHOOKED = 2,
    STATUS_SANITIZER = 4,
    STATUS_EXITING = 8, /* its exit handlers have begun, or its interpreter has begun to shut down */
    STATUS_FINISHED = 16,
    STATUS_UNFOLLOWED = 32, /* an object's heap block was not found */
    STATUS_STOPPED = 64,    /* frees are no longer followed either */
    STATUS_NO_ARENA = 128,  /* a runtime's arena could not be hooked */
    STATUS_ASKED_TO_STOP = 1 << 15, /* its runtime handles a signal to stop, or its exit status says that it did */
    STATUS_OWN_CRASH = 256, /* the tracer's own code faulted, at the first of `crash_frames` */
    STATUS_USED = 512,      /* a runtime is `used` or has a `refusal`, or the tracer crashed: there will be a result */
    STATUS_MMAP_THRESHOLD = 1024, /* the environment sets malloc's threshold for mapping a block */
};

/* What a process waits for its watcher to do: see watcher.h. */
enum {
    REQUEST_SHUTDOWN,
    REQUEST_PYTHON_SHUTDOWN,
    REQUEST_EXIT,
    REQUEST_EXEC,
    REQUEST_REGION,
    REQUEST_KEEP_CODE,
    REQUEST_KINDS,
};

typedef struct {
    u64 magic;
    u32 pid, status;
    u32 log_used; /* in LOG_UNITs */
    u32 epoch;
    u32 any_call;    /* the site whose ticks count the outermost calls, but for releases: the clock of the samples */
    u32 any_release; /* the same for releases */
    u32 unmodelled;  /* a text: the latest function called that has no rules */
    u32 unmodelled_calls;
    u32 last_counted; /* the newest site of handles or of a misuse */
    u32 crash_signal, crash_call, crash_depth;
    u32 full_because; /* an errno, or 0 for a stated limit */
    u32 last_sample;
    u32 keeper;                /* the process id of keeper.h's process */
    u32 keeper_error;          /* an errno: why there is none */
    u32 out_of_descriptors_at; /* the clock when a descriptor was first refused */
    u64 tables_offset;         /* where the tables begin in the file */
    u64 exit_stack;            /* the stack pointer of the thread that ended the process, if that was seen */
    u64 crash_frames[MAX_FRAMES];
    char command[256];
    u32 crash_node, last_stopped;
    u32 client_blocks;           /* how many records with TRAIT_CLIENT have lasted */
    u32 first_run;               /* the epoch in which a session was first run, plus 1 */
    u32 requests[REQUEST_KINDS]; /* not 0 while a thread waits */
    u32 question;                /* a text, for REQUEST_REGION */
    u32 parked;                  /* how many threads stand still, for REQUEST_EXIT */
    u32 forked_at;               /* the epoch of its latest fork, plus 1 */
    u32 inherits_from;           /* the id of its nearest ancestor that had used ORT before the fork */
    u32 unhooked_arena;          /* a text: the mangled name of its class, for STATUS_NO_ARENA */
    u8 padding[36];
    u32 inherited_releases[MAX_TYPES]; /* how many handles from before the fork it has released, by type */
    char answer[8192];                 /* the watcher's, to a question */
    runtime_entry runtimes[MAX_RUNTIMES];
    handle_type types[MAX_TYPES];
    u8 called[MAX_FUNCTIONS]; /* whether each function of the C API has been called, in the order of cdefs/ */
    /* A forked child starts with everything from here on cleared. */
    shard blocks[SHARDS], handles[SHARDS], buffers[SHARDS], links[SHARDS], application[SHARDS], system[1], sessions[1];
    thread_slot threads[MAX_THREADS];
    run_record runs[MOST_RUNS];
    run_record refused_run; /* the latest that failed for lack of memory */
    u64 refused_runs;
    u64 refused_under; /* the process's limit on its address space or its data, or 0 */
    u8 run_padding[48];
    moment beginning, moments[MOMENTS];
    u32 is_ready; /* a session has been ready */
    u32 loads;    /* how many sessions are loading */
    young_block young[SHARDS * YOUNG_BLOCKS];
} ledger_header;

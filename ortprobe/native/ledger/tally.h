/* What one load or one run of a session takes on its own thread, in blocks and arena buffers that may be tensors. */
#pragma once

#include "ledger/storage.h"

/* A graph, and a run's own tables, come in far smaller blocks. */
enum { SMALLEST_TENSOR = 4096 };

/* Lives on the stack of the call. `self.tally` points to the innermost. */
typedef struct tally {
    struct tally *outer;
    int64_t now, most;
    u64 freed;

    /* A node is known by its OpKernelInfo. */
    word node, largest_node;
    int64_t before_node, most_in_node;
    u64 in_nodes;        /* all that kernels have taken. In a load, they are folding constants */
    u64 largest_outside; /* the largest block that no kernel took. In a run, that is a memory pattern */

    /* Of a run. `site` is its call, and `together` is shared by the session's runs in progress. */
    u32 site;
    int64_t *together, most_together;
    u8 shrank; /* as in session_record */

    /* Of a load. A session starts its threads before it reads its model, so `pools` is all taken until then. */
    bool is_load;
    u32 threads;
    int64_t pools;
    u64 mapped;
} tally;

/* The caller fills in the rest first. */
void tally_begin(tally *t);
void tally_end(tally *t);

/* For a thread that has a tally. `bytes` is negative for a block that has ended, and `traits` are its site's. */
void tally_add(u16 traits, int64_t bytes);

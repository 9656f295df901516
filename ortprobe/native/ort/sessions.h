/* What sessions are asked to do: the model, the shapes of inputs, and how many runs overlap.
 * This is the evidence for why an arena or a cache of shapes grew. Sessions from one stack share a record. */
#pragma once

#include "calls/call_context.h"

/* The call has made a session. A model in memory has no `path`, and is known by its `length`. */
void sessions_note_model(call *c, word session, const char *path, u64 length);

typedef struct {
    u32 *overlapping; /* NULL if no run has begun */
    u32 most;
    u64 earlier_growth;
} session_run;

/* Declare the run with ON_LEAVING(sessions_end_run). */
void sessions_begin_run(session_run *run, word session);
void sessions_end_run(session_run *run);

/* The inputs of one run.  */
typedef struct {
    u64 hash, elements;
    bool spelled; /* whether to fill in `text` */
    size_t length;
    char text[sizeof(((session_record *)0)->largest_input)];
} run_inputs;

void sessions_add_input(run_inputs *inputs, const char *name, const int64_t *dimensions, size_t rank);

/* After a run that succeeded. `describe` adds its inputs, and is called a second time if they are the largest yet. */
void sessions_note_run(call *c, const session_run *run, void (*describe)(run_inputs *, void *), void *context);

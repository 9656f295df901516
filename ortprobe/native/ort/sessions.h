/* What sessions take as they load, and what they are asked to do: the evidence for why memory is as large as it is.
 * The sessions that one stack makes from one model share a record. */
#pragma once

#include "calls/call_context.h"
#include "ledger/tally.h"

struct overlap;

/* A load or a run in progress. Clear `has_begun`, and declare it with ON_LEAVING(sessions_end). */
typedef struct {
    bool has_begun;
    tally tally;
    struct overlap *overlap;
    u32 most_runs;
} session_work;

void sessions_begin_load(session_work *work);
/* Before the call has a site, which will tell the models of one stack apart. */
void sessions_begin_run(session_work *work, call *c, word session);
void sessions_end(session_work *work);

/* The call has made a session. A model in memory has no `path`, and is known by its `length`. */
void sessions_note_model(call *c, word session, const char *path, const void *bytes, u64 length);
/* After a load that succeeded. Python takes two for each session. */
void sessions_end_load(session_work *work, word session);
void sessions_note_end(const handle_record *session);

/* The inputs of one run.  */
typedef struct {
    u64 hash, elements;
    bool spelled; /* whether to fill in `text` */
    size_t length;
    char text[sizeof(((session_record *)0)->largest_input)];
} run_inputs;

void sessions_add_input(run_inputs *inputs, const char *name, const int64_t *dimensions, size_t rank);

/* After a run that succeeded. `describe` adds its inputs, and is called a second time if they are the largest yet. */
void sessions_note_run(call *c, const session_work *work, void (*describe)(run_inputs *, void *), void *context);

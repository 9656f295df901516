/* The runs that a watched process is in, kept in the ledger so that they can be read after a kill. A run that failed
 * for lack of memory stays there too. */
#pragma once

#include "calls/nodes.h"
#include "ort/sessions.h"

/* Lives on the stack of the call. Clear `record`, and declare it with ON_LEAVING(runs_end). */
typedef struct current_run {
    run_record *record;
    struct current_run *outer;
} current_run;

INLINE bool runs_are_wanted(void) { return watching || storage_is_for_attaching(); }

/* `path` is NULL or empty for a model in memory. */
void runs_note_model(word session, const char *path);

/* `describe` adds the inputs, and is called a second time if they differ from the last ones. */
void runs_begin(current_run *run, call *c, word session, void (*describe)(run_inputs *, void *), void *context);
void runs_note_failure(const current_run *run);
void runs_end(current_run *run);

/* For a thread that has `self.run`. An `address` of 0 is a block that was refused. */
void runs_note_node(running_node *node);
void runs_note_block(word address, u64 size);
/* An allocator that throws is known only by not coming back. Returns what runs_note_return() takes. */
INLINE u64 runs_note_request(u64 size) {
    u64 earlier = self.run->record->refused;
    self.run->record->refused = size;
    return earlier;
}
INLINE void runs_note_return(u64 earlier) { self.run->record->refused = earlier; }

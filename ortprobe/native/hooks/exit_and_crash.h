/* The life of the process as a whole: its shutdown, its exit or exec, or a crash.
 *
 * Under `watch` a process waits for its scan before it exits or calls exec. So when its parent sees it go, nothing is
 * left that holds its memory, its files or its locks. */
#pragma once

#include "base/base.h"

/* For a ledger that another process will read. */
void process_start(void);

/* Before any other exit handler is registered, so that this one runs last. */
void process_wait_at_exit(void);

/* Lets the watcher look once more, with this request. What is released from now on was not given back in time. */
void process_begin_shutdown(int request);

/* The keeper: an idle process that shares this one's memory, and so keeps it readable after a sudden end.
 *
 * A process that exits or calls exec waits for its scan, and ortprobe ends the keeper before it goes on. One that dies
 * of a signal, or by a direct system call, cannot wait. Tracing it would cost a stop for each signal, and shut out
 * debuggers and LeakSanitizer. The keeper costs the program nothing: it is no child of it, has none of its descriptors
 * and takes no signals. Once it is alone it unmaps the shared files, because a mapping keeps its file's locks.
 * ortprobe kills it after the scan, and it ends when ortprobe does. */
#pragma once

#include "base/base.h"

/* Starts it unless it is there, if ortprobe holds the lock file beside the ledger. */
void keeper_start(void);

/* ortprobe has ended it for an exec. If that fails, keeper_start() starts another. */
void keeper_forget(void);

/* valgrind dies of a process that shares its memory, and of signals that it has reserved. */
bool keeper_is_under_valgrind(void);

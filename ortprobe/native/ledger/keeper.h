/* The keeper: an idle process that shares this one's memory, and so keeps it readable after any ending.
 *
 * A scan for pointers needs the memory as it was at the end. Tracing the program until then would cost a stop for each
 * signal, and shut out debuggers and LeakSanitizer. The keeper costs the program nothing: it is no child of it, has
 * none of its descriptors and takes no signals. ortprobe kills it after the scan, and it ends when ortprobe does. */
#pragma once

/* Once for each process image, if ortprobe holds the lock file beside the ledger. */
void keeper_start(void);
/* A second keeper, with the memory as it is now. Its pages are shared until the program writes to them. */
void keeper_start_copy(void);

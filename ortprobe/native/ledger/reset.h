/* Empties the ledger of a running program, for an attach. The log's entries stay, because hooks and threads keep ids.
 *
 * The gate must be closed. A thread that passed it earlier can still be at work, so from reset_begin() to reset_end()
 * the log and all shards are locked. The ledger may be moved meanwhile. */
#pragma once

void reset_begin(void);
void reset_end(void);

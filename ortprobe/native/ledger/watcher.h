/* Asks `ortprobe watch` to look at this process now, and waits until it has.
 *
 * A request is a word in the ledger, and a ring of the bell, which is a page that all watched processes share. So it
 * needs no descriptor and no permission, and no system call but futex. The watcher counts a heartbeat in that page.
 * If the heartbeat stops, the process goes on without an answer. ortprobe/ledger/bell.py is the other side. */
#pragma once

#include "base/base.h"

/* Finds the bell beside the ledger. A probe's process and an attached one have none. */
void watcher_start(void);

/* Has the watcher look for news, such as a new process. It never waits, and a child of vfork may call it. */
void watcher_ring(void);

/* Whether there is a watcher that may want to look at this process. */
bool watcher_is_interested(void);

/* Returns whether the watcher answered. Callers of the same kind take turns. */
bool watcher_ask(int kind);

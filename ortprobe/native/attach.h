/* `ortprobe watch --pid`: recording that begins and ends while the program runs.
 *
 * A debugger loads the tracer and starts one thread. That thread does the rest, so nothing here can leave the program
 * stopped. It records for as long as ortprobe holds its lock, and so also ends when ortprobe is killed. Hooks stay in
 * place afterwards, and pass every call through. */
#pragma once

#include "base/base.h"

/* ortprobe/commands/watch/debugger.py has the same numbers. */
enum { ATTACH_STARTED, ATTACH_TRACED_ALREADY, ATTACH_BUSY, ATTACH_NO_THREAD };

/* `prepare` starts the tracer with that folder, or has a started one read the folder's pairs.
 * `started`: the tracer was started before, by an attach or otherwise. */
int attach_start(const char *folder, bool started, void (*prepare)(const char *folder));

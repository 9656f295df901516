/* Tells a fault in the tracer's own code from one in ORT or the program, which must not be blamed for it. */
#pragma once

#include <signal.h>
#include <stdbool.h>

/* For the handler of a fault. True if the fault is the tracer's; the ledger's crash then says so.
 * `noted`: this thread has written its signal and call there. Do that first, since a wild jump ends the unwinder. */
bool own_crash_note(int number, const siginfo_t *info, bool noted);

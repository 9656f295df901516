/* Records where each thread stands, in a probe's process that has run out of time and is about to be killed. */
#pragma once

/* A thread that gets the signal `stop` adds a `stopped_thread` to the log. It raises `show_python`, for Python's
 * faulthandler, with descriptor 0 open on the file python-stack-THREAD beside the ledger. Then it blocks both signals,
 * which tells the runner that it is done, and never goes on. */
void time_out_listen(int stop, int show_python);

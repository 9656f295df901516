/* The life of the process as a whole: its exit, a crash, and its total memory. */
#pragma once

#include "base/base.h"

/* For a ledger that another process will read. */
void process_start(void);

/* Takes one sample for each doubling of the number of calls. */
extern u32 process_next_sample;
void process_sample_now(u32 calls);

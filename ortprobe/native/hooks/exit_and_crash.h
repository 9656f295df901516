/* The life of the process as a whole: its exit, or a crash. */
#pragma once

#include "base/base.h"

/* For a ledger that another process will read. */
void process_start(void);

/* For `ortprobe profile`: a log of the nodes of one run, their outputs, and the buffers that come and go, in order.
 *
 * It is off unless a process asks for it before the tracer starts. That process's ledger then has no heap blocks,
 * because the log takes the place of the heap hooks. ortprobe/commands/profile/recording.py reads it. */
#pragma once

#include "calls/nodes.h"

extern bool run_log_wanted;

void run_log_hook_heap(void);

/* `arena` is ORT's IAllocator, or 0 for the heap. Log a free before it is done, while the address is still taken. */
void run_log_alloc(word arena, word address, word size);
void run_log_free(word address);

/* Around a kernel's Compute. `context` is its OpKernelContext. */
void run_log_enter(const running_node *node);
void run_log_leave(word kernel, word context);

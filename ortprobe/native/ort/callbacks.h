/* Callbacks through which handles change hands: a custom operator's, and RunAsync's. */
#pragma once

#include "calls/call_context.h"

/* Lets the tracer see which statuses the operator returns to ORT. The struct keeps its address. */
void callbacks_hook_operator(word custom_op);

typedef struct async_run async_run;

/* Replaces the callback and its user data with ones that first record the outputs and the status. */
async_run *callbacks_wrap_run(call *c, const word *outputs, size_t count, word *callback, word *user_data);
/* RunAsync failed, so the callback will not come. */
void callbacks_cancel_run(async_run *run);

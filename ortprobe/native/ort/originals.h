/* The main table of each hooked runtime, for the tracer's own calls to ORT. */
#pragma once

#include "ort/sessions.h"

void originals_set(int runtime, const word *table);

/* Adds the shapes of those `values` that are tensors. */
void originals_describe(int runtime, run_inputs *inputs, const char *const *names, const word *values, size_t count);

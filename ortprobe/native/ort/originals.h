/* The main table of each hooked runtime, for the tracer's own calls to ORT. */
#pragma once

#include "linker/stubs.h"
#include "ort/sessions.h"

/* ORT's own function in a slot, which may hold the tracer's stub in front of that of --apply. */
INLINE word originals_behind(word function) { return unstubbed(unstubbed(function)); }

void originals_set(int runtime, const word *table, int minor);

/* The 20 of version 1.20. */
int originals_minor(int runtime);

/* For the slots that scripts/generate_rules.py names. The runtime must be new enough to have the function. */
word originals_function(int runtime, int slot);
/* Calls a function that returns a status, and says whether it succeeded. */
bool originals_call(int runtime, int slot, word first, word second, word third);
/* Calls a function of one argument that returns no status, unless that argument is NULL. */
word originals_get(int runtime, int slot, word argument);

/* Adds the shapes of those `values` that are tensors. */
void originals_describe(int runtime, run_inputs *inputs, const char *const *names, const word *values, size_t count);

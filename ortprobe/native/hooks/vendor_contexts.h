/* CUDA contexts. Destroying or resetting one frees most of what was made in it, with no further calls to see.
 *
 * The driver is asked which context is current, by functions that change nothing. Where there is no driver to ask,
 * everything belongs to device 0. */
#pragma once

#include "linker/stubs.h"

/* Calls `function`, which is the original of a hook, and follows what that does to contexts. */
typedef word (*context_effect)(frame *f, word function);

typedef struct {
    const char *symbol;
    context_effect effect;
} context_function;

/* Ends with an empty entry. */
extern const context_function context_functions[];

/* The scope, in the sense of vendor_keys.h, of what this thread has just made. */
u8 contexts_current_scope(void);

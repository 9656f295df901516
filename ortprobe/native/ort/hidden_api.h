/* Finds an ORT that exports no entry point: one that is linked statically, or the Python package's. Uses no symbol
 * table, and runs no code of a library that is not known to hold an ORT. */
#pragma once

#include "linker/modules.h"

/* OrtApiBase. */
typedef struct {
    word *(*get_api)(u32 version);
    const char *(*get_version)(void);
} api_base;

/* The first API version had 102 functions. */
enum { SHORTEST_TABLE = 100 };

/* Cheap enough for every library of every process. */
bool hidden_api_is_in(const module *m);

/* For a module that holds an ORT. NULL if its code has a form that is not known here. */
const api_base *hidden_api_find(const module *m);

/* Hooks a function that no table or import leads to, by changing where the calls to it go. Only on x86-64. */
#pragma once

#include "linker/modules.h"
#include "linker/stubs.h"

/* The library's other direct calls to the function that `wrapper` calls first go to `handler` from now on. False if
 * there are none, or if they cannot be changed. A library can have one such hook. */
bool direct_calls_hook(const module *m, word wrapper, frame_handler handler, word data);

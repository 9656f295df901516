/* Hooks the kernels of ORT and its providers, so that each thread knows which graph node it is working on. */
#pragma once

#include "linker/modules.h"

/* Does nothing where the library's classes are not as expected. */
void kernels_hook(const module *m);

/* `member` is a custom operator's CreateKernel. */
void kernels_hook_constructor(word *member);

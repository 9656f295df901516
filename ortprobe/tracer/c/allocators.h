/* OrtAllocator's own Alloc and Free, which C and C++ callers use without going through the table. */
#pragma once

#include "base.h"

void allocators_start(void);
/* Returns false for an allocator with no Free: it lends memory that nobody has to give back. */
bool allocators_hook(word allocator);

/* Whether ORT implements it. Only then have all of its blocks been seen. */
bool allocators_is_runtimes(word allocator);

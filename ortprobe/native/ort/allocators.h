/* OrtAllocator's own Alloc, Reserve, AllocOnStream and Free, which C and C++ callers use without going through the
 * table. */
#pragma once

#include "base/base.h"

typedef enum {
    ALLOCATOR_FOLLOWED,
    ALLOCATOR_PROGRAMS, /* the program may call its Free directly, or empty a pool at once */
    ALLOCATOR_LENDING,  /* it has no Free, so nobody has to give anything back */
} allocator_kind;

allocator_kind allocators_hook(word allocator);

/* Whether a block from such an allocator can be called a leak if its end is not seen. */
bool allocators_will_see_end(allocator_kind kind, word block);

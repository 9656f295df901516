/* The start of OrtAllocator. */
#pragma once

#include "linker/modules.h"
#include "linker/stubs.h"

typedef struct {
    u32 version;
    word alloc, free;
} ort_allocator;

/* Whether ORT implements it. Only then have all of its blocks been seen. */
INLINE bool allocators_is_runtimes(word allocator) {
    return allocator && module_flags_at(unstubbed(((ort_allocator *)allocator)->free)) & MODULE_RUNTIME;
}

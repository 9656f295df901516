/* The start of OrtAllocator. */
#pragma once

#include "linker/modules.h"
#include "linker/stubs.h"

typedef struct {
    u32 version;
    word alloc, free, info, reserve, get_stats, alloc_on_stream;
} ort_allocator;

/* The versions from which the struct has these members. */
enum { RESERVE_VERSION = 18, ALLOC_ON_STREAM_VERSION = 23 };

/* Whether ORT implements it. Only then have all of its blocks been seen. */
INLINE bool allocators_is_runtimes(word allocator) {
    return allocator && module_flags_at(unstubbed(((ort_allocator *)allocator)->free)) & MODULE_RUNTIME;
}

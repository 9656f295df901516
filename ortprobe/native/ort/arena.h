/* ORT's arenas: the regions that they take from the heap, and the buffers that they hand out, which no heap hook sees.
 *
 * No public API shows these, so the virtual Alloc and Free of ORT's class BFCArena are hooked. They are found by the
 * class's type information, which survives stripping. A build in which they are not found is marked in the ledger. */
#pragma once

#include "calls/call_context.h"
#include "linker/modules.h"

void arena_hook(const module *runtime);

/* From the heap hooks. */
void arena_add_region(word address, u64 size, creation created);
void arena_remove_region(word address, u64 size);

/* ORT's arenas: the regions that they take, and the buffers that they hand out, which no heap hook sees.
 *
 * No public API shows these, so the virtual Alloc and Free of BFCArena and of every class like it are hooked. An arena
 * that cannot be hooked is marked in the ledger. */
#pragma once

#include "calls/call_context.h"
#include "linker/modules.h"

void arena_hook(const module *runtime);
/* Before 1.23 a provider's arena hands out buffers through a method that is not virtual. That takes a change of the
 * runtime's code, so it waits until a provider is loaded. */
void arena_hook_streams(const module *runtime);

/* From the hooks of the heap, and of vendors' memory. */
void arena_add_region(word address, u64 size, creation created);
void arena_remove_region(word address, u64 size);

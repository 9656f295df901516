/* Tells lost memory from a cache that is still filling: a cache's blocks are pointed to. */
#pragma once

#include "base.h"

/* `keys` are blocks' inverted addresses, in ascending order of address. Sets `reached[i]` if any writable memory
 * outside these blocks leads to block i. A stale pointer counts too, so only "not reached" is certain.
 * Returns false if the memory could not be searched. */
bool reach_search(const u64 *keys, const u64 *sizes, u8 *reached, size_t count);

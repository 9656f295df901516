/* Tells lost memory from a cache that is still filling: a cache's blocks are pointed to. */
#pragma once

#include "base/base.h"

/* `keys` are blocks' inverted addresses, in ascending order of address. `ways[i]` gets a bit for each way in which
 * writable memory outside these blocks leads to block i: at a fixed distance from its start, or just past the padding
 * that aligns it. An owner has to find the start again, so it holds all its blocks in one way; stale pointers land
 * anywhere. They count too, so only a missing bit is certain. Returns false if the memory could not be searched. */
bool reach_search(const u64 *keys, const u64 *sizes, u64 *ways, size_t count);

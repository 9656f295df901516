/* Heap blocks: the malloc family and C++'s operators, whichever allocator is behind them.
 * Frees are seen everywhere; a block is recorded if ORT's libraries ask for it or an API call is in progress. */
#pragma once

#include "calls/call_context.h"

/* In a program built with a sanitizer the heap is left to it, and these answer from its allocator. */
void heap_start(void);

/* Marks the block at `address`, if one of at most `largest` bytes starts there, so that handles.c hears of
 * its end. Stores its size. */
bool heap_mark(word address, u64 largest, u64 *size);

/* Whether a block starts at `address` that no known handle accounts for. */
bool heap_is_non_handle_block(word address);
bool heap_made_in(call *c, word address);

/* Whether `address` lies in any block. Slow: for suspected misuse only. */
bool heap_contains(word address);

/* The start of the block that holds `address` near its beginning, or 0. */
word heap_block_around(word address);

/* Heap blocks: the malloc family and C++'s operators, whichever allocator is behind them.
 * Frees are seen everywhere; a block is recorded if ORT's libraries ask for it or an API call is in progress. */
#pragma once

/* In a program built with a sanitizer the heap is left to it. */
void heap_start(void);

/* Another process's memory, or a core file's, for ortprobe/system/memory_view.py.
 *
 * This folder runs in whichever process reads, and has no part in recording. It does what Python is too slow for:
 * a heap has millions of chunks. The memory may change while it is read, so nothing in it is trusted. */
#pragma once

#include "base/base.h"

/* The unit of reading. Every system's pages are a multiple of it. */
enum { PAGE = 4096, CACHED_PAGES = 512 };

/* A range of addresses, and where it lies in the file. Its mapping ends at `limit`. Pages are numbered across all
 * pieces, and it starts at `page`. `resident` is the fraction of it that is in memory, and `share` the fraction that is
 * charged to this process. */
typedef struct {
    word start, end, limit, offset, page;
    double resident, share;
} piece;

typedef struct {
    word addresses[CACHED_PAGES]; /* 0 for an empty slot */
    word pages[CACHED_PAGES][PAGE / sizeof(word)];
} page_cache;

/* `pieces` are in ascending order. Nothing outside them is ever read. */
typedef struct {
    long fd;
    const piece *pieces;
    size_t piece_count;
    page_cache *cache;
} view;

/* Empties the cache, as each call from Python must. */
void view_refresh(const view *v);
/* The first piece that ends after `address`. It may be the end of the array. */
const piece *view_piece_from(const view *v, word address);
/* The piece that holds `address`, or NULL. */
const piece *view_piece(const view *v, word address);
/* 0 where nothing can be read. */
word view_word(const view *v, word address);

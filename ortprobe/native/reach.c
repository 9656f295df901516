#include "reach.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ledger/thread.h"

enum { PAGES = 64 };
/* An owner points at a block's start, or just past a header or padding. Further in, stale pointers abound. */
enum { NEAR_START = 256, LARGEST_HEADER = 16 };
/* Below this bit there is one for each word of distance. */
#define PAST_PADDING ((u64)1 << (NEAR_START / 8 + 1))
#define EVERY_WAY (2 * PAST_PADDING - 1)
#define FOLLOWED ((u64)1 << 63)
#define MOST_BYTES ((u64)8 << 30)
#define ADDRESS_BITS (((word)1 << 48) - 1)

typedef struct {
    const u64 *keys, *sizes;
    u64 *ways;
    size_t count, page;
    int memory, pagemap;
    word *buffer;
    u64 searched;
} search;

/* The block that holds an address, or `count`. The address comes inverted, like the keys. */
static size_t block_at(const search *s, u64 inverted) {
    size_t low = 0, high = s->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (s->keys[middle] >= inverted) low = middle + 1;
        else high = middle;
    }
    return low && s->keys[low - 1] - inverted < s->sizes[low - 1] + !s->sizes[low - 1] ? low - 1 : s->count;
}

static u64 ways_to_hold(word pointer, u64 offset, u64 size) {
    if (!offset) return EVERY_WAY;
    /* The next chunk's header may begin in a block's last word, and the allocator points there. */
    if (offset > NEAR_START || (offset % 16 == 0 && offset + 8 >= size)) return 0;
    word alignment = pointer & -pointer;
    return (u64)1 << offset / 8 | (alignment >= 16 && offset <= alignment + LARGEST_HEADER ? PAST_PADDING : 0);
}

/* Reads through /proc, which fails rather than faults if another thread unmaps the range. */
static void search_range(search *s, word start, word end, bool is_root) {
    u64 highest = s->keys[0], lowest = s->keys[s->count - 1] - s->sizes[s->count - 1];
    for (size_t chunk = PAGES * s->page; start < end; start += chunk) {
        ssize_t got = pread(s->memory, s->buffer, end - start < chunk ? end - start : chunk, (off_t)start);
        for (ssize_t i = 0; i < got / 8; i++) {
            u64 inverted = ~(s->buffer[i] & ADDRESS_BITS);
            if (inverted > highest || inverted < lowest) continue;
            size_t block = block_at(s, inverted);
            if (block == s->count || (is_root && block_at(s, ~(start + (word)i * 8)) != s->count)) continue;
            s->ways[block] |= ways_to_hold(~inverted, s->keys[block] - inverted, s->sizes[block]);
        }
    }
}

/* Pages that were never touched hold nothing, and reserved address space can be vast. */
static void search_mapping(search *s, word start, word end) {
    for (u64 pages[PAGES]; start < end && s->searched < MOST_BYTES; start += PAGES * s->page) {
        word stop = end - start < PAGES * s->page ? end : start + PAGES * s->page;
        ssize_t got = pread(s->pagemap, pages, (stop - start) / s->page * 8, (off_t)(start / s->page * 8));
        u64 any = got <= 0 ? ~(u64)0 : 0;
        for (ssize_t i = 0; i < got / 8; i++) any |= pages[i];
        s->searched += any >> 62 ? stop - start : sizeof pages;
        if (any >> 62) search_range(s, start, stop, true);
    }
}

static bool search_all(search *s, FILE *maps) {
    char access[5];
    for (unsigned long start, end; fscanf(maps, "%lx-%lx %4s%*[^\n]", &start, &end, access) == 3;) {
        word own = (word)s->buffer;
        if (access[1] != 'w' || access[3] != 'p') continue;
        if (own < start || own >= end) search_mapping(s, start, end);
        else {
            search_mapping(s, start, own);
            search_mapping(s, own + PAGES * s->page, end);
        }
    }
    for (bool more = true; more;) {
        more = false;
        for (size_t i = 0; i < s->count; i++) {
            if (!s->ways[i] || s->ways[i] & FOLLOWED) continue;
            s->ways[i] |= FOLLOWED;
            search_range(s, ~s->keys[i], ~s->keys[i] + s->sizes[i], false);
            more = true;
        }
    }
    for (size_t i = 0; i < s->count; i++) s->ways[i] &= EVERY_WAY;
    return s->searched < MOST_BYTES;
}

bool reach_search(const u64 *keys, const u64 *sizes, u64 *ways, size_t count) {
    INSIDE_TRACER;
    size_t page = (size_t)getpagesize();
    search s = {keys,
                sizes,
                ways,
                count,
                page,
                open("/proc/self/mem", O_RDONLY | O_CLOEXEC),
                open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC),
                storage_private(PAGES * page),
                0};
    FILE *maps = fopen("/proc/self/maps", "re");
    bool ok = count && maps && s.memory >= 0 && s.buffer && search_all(&s, maps);
    if (maps) fclose(maps);
    if (s.buffer) munmap(s.buffer, PAGES * page);
    close(s.memory);
    close(s.pagemap);
    return ok;
}

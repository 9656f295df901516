#include "reach.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "thread.h"

enum { PAGES = 64, FOUND = 1, FOLLOWED = 2 };
/* An owner points at a block's start, or just past a header or padding. Further in, stale pointers abound. */
enum { NEAR_START = 256 };
#define MOST_BYTES ((u64)8 << 30)
#define ADDRESS_BITS (((word)1 << 48) - 1)

typedef struct {
    const u64 *keys, *sizes;
    u8 *reached;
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
            /* The next chunk's header may begin in a block's last word, and the allocator points there. */
            u64 offset = s->keys[block] - inverted;
            if (!offset || (offset <= NEAR_START && (offset % 16 || offset + 8 < s->sizes[block])))
                s->reached[block] |= FOUND;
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
            if (s->reached[i] != FOUND) continue;
            s->reached[i] |= FOLLOWED;
            search_range(s, ~s->keys[i], ~s->keys[i] + s->sizes[i], false);
            more = true;
        }
    }
    return s->searched < MOST_BYTES;
}

bool reach_search(const u64 *keys, const u64 *sizes, u8 *reached, size_t count) {
    INSIDE_TRACER;
    size_t page = (size_t)getpagesize();
    search s = {keys,
                sizes,
                reached,
                count,
                page,
                open("/proc/self/mem", O_RDONLY | O_CLOEXEC),
                open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC),
                store_private(PAGES * page),
                0};
    FILE *maps = fopen("/proc/self/maps", "re");
    bool ok = count && maps && s.memory >= 0 && s.buffer && search_all(&s, maps);
    if (maps) fclose(maps);
    if (s.buffer) munmap(s.buffer, PAGES * page);
    close(s.memory);
    close(s.pagemap);
    return ok;
}

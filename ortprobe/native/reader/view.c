#include "reader/view.h"

#include <string.h>
#include <unistd.h>

void view_refresh(const view *v) { memset(v->cache->addresses, 0, sizeof v->cache->addresses); }

const piece *view_piece_from(const view *v, word address) {
    size_t low = 0, high = v->piece_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (v->pieces[middle].end <= address) low = middle + 1;
        else high = middle;
    }
    return v->pieces + low;
}

const piece *view_piece(const view *v, word address) {
    const piece *p = view_piece_from(v, address);
    return p < v->pieces + v->piece_count && p->start <= address ? p : NULL;
}

/* The words from `address` to the end of its page, or NULL. */
static const word *cached(const view *v, word address) {
    word page = address / PAGE * PAGE, slot = address / PAGE % CACHED_PAGES;
    if (!page || address % sizeof(word)) return NULL;
    if (v->cache->addresses[slot] != page) {
        const piece *p = view_piece(v, page);
        if (!p) return NULL;
        bool whole = pread((int)v->fd, v->cache->pages[slot], PAGE, (off_t)(p->offset + page - p->start)) == PAGE;
        v->cache->addresses[slot] = whole ? page : 0;
        if (!whole) return NULL;
    }
    return &v->cache->pages[slot][address % PAGE / sizeof(word)];
}

word view_word(const view *v, word address) {
    const word *found = cached(v, address);
    return found ? *found : 0;
}

/* Leaves `out` as it is where nothing can be read. */
static void copy(const view *v, word *out, word address, size_t count) {
    for (size_t done = 0, part; done < count * sizeof(word); done += part) {
        const word *found = cached(v, address + done);
        part = PAGE - (address + done) % PAGE;
        if (part > count * sizeof(word) - done) part = count * sizeof(word) - done;
        if (found) memcpy((char *)out + done, found, part);
    }
}

EXPORT void ortprobe_read(const view *v, word *out, word address, size_t count) {
    view_refresh(v);
    copy(v, memset(out, 0, count * sizeof(word)), address, count);
}

/* Stores `width` words from each of the addresses, over zeros. */
EXPORT void ortprobe_gather(const view *v, const word *addresses, size_t count, size_t width, word *out) {
    view_refresh(v);
    for (size_t i = 0; i < count; i++) copy(v, out + i * width, addresses[i], width);
}

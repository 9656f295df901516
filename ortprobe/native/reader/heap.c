/* Reads glibc's heap, for ortprobe/system/glibc_heap.py: which chunks are free, and which blocks an object reaches. */
#include <stdlib.h>

#include "reader/view.h"

/* A chunk's words. The first has the size of the chunk before while that is free, and is else the end of its block. */
enum { SIZE = 8, HEADER = 16, SMALLEST = 32 };
/* The low bits of a size. No chunk has the fourth. */
enum { PREVIOUS_IN_USE = 1, MAPPED = 2, FLAGS = 7, UNALIGNED = 8 };
/* Data may look like a header, but hardly like this many in a row. */
enum { CONVINCING_HEADERS = 6 };

typedef struct {
    word start, end;
} range;

static word size_of(const view *v, word chunk) { return view_word(v, chunk + SIZE) & ~(word)FLAGS; }

/* The chunk after this one in a heap that ends at `end`, or 0 if this is none. */
static word next_chunk(const view *v, word chunk, word end) {
    word header = view_word(v, chunk + SIZE), size = header & ~(word)FLAGS;
    return header & (MAPPED | UNALIGNED) || size < SMALLEST || size > end - chunk ? 0 : chunk + size;
}

/* The first chunk after a gap, or after a place that changed under the walk. */
static word find_chunk(const view *v, word from, word end) {
    for (; from < end; from += HEADER) {
        const piece *p = view_piece_from(v, from);
        if (p == v->pieces + v->piece_count) break;
        if (from < p->start) from = p->start;
        word chunk = from;
        for (int i = 0; i < CONVINCING_HEADERS && chunk && chunk < end; i++) chunk = next_chunk(v, chunk, end);
        if (chunk && from < end) return from;
    }
    return end;
}

static size_t page_number(const piece *p, word address) { return p->page + (address - p->start) / PAGE; }

/* Walks from `rest->start`, which it moves on, until `room` free chunks are stored. Returns their number.
 * If there is an `index`, it gets for each page the offset of the first block that starts there, plus 1. */
EXPORT size_t ortprobe_walk_heap(const view *v, range *rest, u16 *index, range *out, size_t room) {
    size_t found = 0;
    word indexed = 0;
    view_refresh(v);
    while (rest->start < rest->end && found < room) {
        word chunk = rest->start, block = chunk + HEADER, next = next_chunk(v, chunk, rest->end);
        rest->start = next ? next : find_chunk(v, block, rest->end);
        if (!next) continue;
        const piece *p = index && block / PAGE != indexed ? view_piece(v, block) : NULL;
        if (p && !index[page_number(p, block)]) index[page_number(p, block)] = (u16)(block % PAGE + 1);
        indexed = block / PAGE;
        if (next < rest->end && !(view_word(v, next + SIZE) & PREVIOUS_IN_USE) && view_word(v, next) == next - chunk)
            out[found++] = (range){block, next};
    }
    return found;
}

/* From glibc 2.32 a link is mixed with its own address. */
static word unmixed_link(const view *v, word chunk) { return view_word(v, chunk + HEADER) ^ (chunk + HEADER) >> 12; }

/* In a heap at a low address, as in a program that is no PIE, mixing moves a link so little that both readings may
 * lead to a chunk of this size. So where they do, it takes the mixed one only if that goes on for some steps. */
static bool has_mixed_link(const view *v, word chunk, word size) {
    if (size_of(v, view_word(v, chunk + HEADER)) != size) return true;
    for (int steps = 0; steps < 8 && (chunk = unmixed_link(v, chunk)); steps++)
        if (chunk % HEADER || size_of(v, chunk) != size) return false;
    return true;
}

/* Follows a fastbin, whose chunks of `size` look in use to the walk. `*chunk` moves on, and is 0 at the end. */
EXPORT size_t ortprobe_follow_fastbin(const view *v, word *chunk, word size, range *out, size_t room) {
    size_t found = 0;
    view_refresh(v);
    for (word landmark = 0; found < room; found++) {
        /* Brent's test. A list that is being changed may go in a circle, and then nothing in it is sure. */
        if (*chunk == landmark && landmark) return *chunk = 0;
        if (*chunk % HEADER || size_of(v, *chunk) != size) return *chunk = 0, found;
        if (!(found & (found - 1))) landmark = *chunk;
        word block = *chunk + HEADER;
        out[found] = (range){block, *chunk + size};
        *chunk = has_mixed_link(v, *chunk, size) ? unmixed_link(v, *chunk) : view_word(v, block);
    }
    return found;
}

/* ---- What an object reaches ---- */

/* Uninitialised words in its blocks are stale pointers, some of which lead into other owners' blocks, or the
 * program's. So all owners advance together, and the nearest takes a block; none goes further than a few steps from an
 * object of a known class; and a block of DOUBTFUL bytes or more must be `vouched_for`. */
enum { DOUBTFUL = 1 << 16 };
/* An aligned block is most likely a tensor's, so only this much of it is searched. */
enum { MOST_SEARCHED = 1 << 22 };
/* A pointer may carry a tag, or skip a count. A string's skips its length, capacity and count in the ABI from before
 * C++11. One that Eigen aligned by hand lies further in. */
enum { MOST_SKIPPED = 15, OLD_STRING = 24, ALIGNMENT = 64, MOST_ALIGNED = 128 };
enum { QUEUE = 1 << 18, MOST_NESTED = 64 };

/* What one owner's blocks add up to. Those from `large` bytes on are counted in the second element.
 * It goes up to `deepest` steps from an object of a known class. */
typedef struct {
    double large, deepest, resident[2], share[2];
} total;

/* `depth` counts the steps from an object of a known class. `is_sure`: that is a message of protobuf, which leaves no
 * member uninitialised, or is one step away. */
typedef struct {
    word start;
    u32 size, owner : 27, is_sure : 1, depth : 4;
} block;

/* The state of a search, which Python keeps. */
typedef struct {
    const view *v;
    const u16 *index;
    u8 *marks; /* a bit for each SMALLEST bytes of the pieces */
    block *queue;
    const word *vtables; /* those of the known classes, in ascending order; plus 1 for one that `is_sure` */
    size_t vtable_count, head, tail, nesting;
} search;

static bool stands_for(word pointer, range r) {
    word skipped = pointer - r.start;
    bool is_aligned = skipped <= MOST_ALIGNED && pointer % ALIGNMENT == 0 && r.end - r.start >= PAGE;
    return pointer < r.end && (skipped <= MOST_SKIPPED || skipped == OLD_STRING || is_aligned);
}

/* The block in use that `pointer` stands for, or an empty range. */
static range block_at(const search *s, word pointer) {
    const view *v = s->v;
    const piece *own = view_piece(v, pointer);
    word page = pointer / PAGE * PAGE;
    for (word at = (pointer - MOST_ALIGNED) / PAGE * PAGE; own && at <= page; at += PAGE) {
        const piece *p = view_piece(v, at);
        word first = p ? s->index[page_number(p, at)] : 0;
        for (word start = at + first - 1, size; first && start <= pointer; start += size) {
            if ((size = size_of(v, start - HEADER)) < SMALLEST) break;
            range r = {start, start + size - SIZE};
            if (stands_for(pointer, r) && view_word(v, r.end) & PREVIOUS_IN_USE) return r;
        }
    }
    /* A block with a mapping of its own has a header at the start of that. */
    if (!own || pointer - page > HEADER + MOST_ALIGNED || s->index[page_number(own, page)]) return (range){0};
    word header = view_word(v, page + SIZE), size = (header & ~(word)FLAGS) + HEADER;
    range r = {page + HEADER, page + size / PAGE * PAGE};
    bool is_mapped = !view_word(v, page) && (header & FLAGS) == MAPPED && size % PAGE <= HEADER;
    return is_mapped && size - HEADER <= own->limit - page && stands_for(pointer, r) ? r : (range){0};
}

/* False if somebody has it already. */
static bool take(const search *s, range r) {
    const piece *p = view_piece(s->v, r.start);
    if (!p) return false;
    size_t bit = (page_number(p, r.start) * PAGE + r.start % PAGE) / SMALLEST;
    bool is_taken = s->marks[bit / 8] >> bit % 8 & 1;
    s->marks[bit / 8] |= (u8)(1 << bit % 8);
    return !is_taken;
}

/* Whether the word at `place` in `holder` owns the large block `r`. An object of a known class owns an aligned
 * buffer, or a container, which has the size or a second pointer close by. One step further may lie such a buffer, or a
 * string. */
static bool vouched_for(const view *v, block holder, word place, range r) {
    word size = r.end - r.start, pointer = view_word(v, place), next = view_word(v, place + SIZE);
    word capacity = view_word(v, pointer == r.start + OLD_STRING ? r.start + SIZE : place + 2 * SIZE);
    bool is_aligned = pointer % ALIGNMENT == 0, is_string = size - capacity < 2 * PAGE;
    if (holder.depth) return holder.depth == 1 && (is_aligned || (is_string && place == holder.start));
    return is_aligned || is_string || next - r.start <= size || size - next * sizeof(word) < PAGE;
}

static void count(const search *s, range r, total *t) {
    bool is_large = (double)(r.end - r.start) >= t->large;
    const piece *end = s->v->pieces + s->v->piece_count;
    r.start -= SIZE;
    for (const piece *p = view_piece_from(s->v, r.start); p < end && p->start < r.end; p++) {
        double bytes = (double)((r.end < p->end ? r.end : p->end) - (r.start > p->start ? r.start : p->start));
        t->resident[is_large] += bytes * p->resident;
        t->share[is_large] += bytes * p->share;
    }
}

static int compare(const void *one, const void *other) {
    word a = *(const word *)one | 1, b = *(const word *)other | 1;
    return (a > b) - (a < b);
}

/* The array of a message's repeated field is stale beyond its length. It starts with that length, and the field has the
 * capacity just before its pointer; or in later releases it starts with the capacity, and then the length. */
static u32 used_part(const view *v, block b, word place) {
    word first = view_word(v, b.start), capacity = view_word(v, place - SIZE) >> 32, room = b.size / sizeof(word);
    word length = (u32)first <= capacity && capacity < room ? (u32)first : first >> 32;
    return (u32)first < room && length < room ? (u32)((1 + length) * sizeof(word)) : b.size;
}

static void search_block(search *s, block b, total *totals);

/* Follows the pointer at `place`, which is 0 for a root. What a sure object holds is searched at once, ahead of other
 * owners' stale pointers. So is anything when the queue is full, so that memory stays bounded. */
static void reach(search *s, word pointer, word place, block from, total *totals) {
    range r = block_at(s, pointer);
    word size = r.end - r.start;
    if ((place && size >= DOUBTFUL && !vouched_for(s->v, from, place, r)) || !take(s, r)) return;
    count(s, r, &totals[from.owner]);
    word first = view_word(s->v, r.start);
    const word *known = bsearch(&first, s->vtables, s->vtable_count, sizeof first, compare);
    word most = pointer % ALIGNMENT ? UINT32_MAX : MOST_SEARCHED;
    block b = {r.start, (u32)(size < most ? size : most), from.owner, false, 0};
    b.is_sure = known ? *known & 1 : from.is_sure && !from.depth;
    if (b.is_sure && !known) b.size = used_part(s->v, b, place);
    b.depth = known || !place ? 0 : from.depth + 1;
    if (b.depth >= totals[b.owner].deepest) return;
    bool has_room = s->tail - s->head < QUEUE;
    if ((b.is_sure || !has_room) && s->nesting < MOST_NESTED) {
        s->nesting++;
        search_block(s, b, totals);
        s->nesting--;
    } else if (has_room) {
        s->queue[s->tail++ % QUEUE] = b;
    }
}

static void search_block(search *s, block b, total *totals) {
    word lowest = s->v->pieces[0].start, highest = s->v->pieces[s->v->piece_count - 1].end;
    for (word at = b.start; at < b.start + b.size; at += sizeof(word)) {
        word pointer = view_word(s->v, at);
        if (pointer >= lowest && pointer < highest) reach(s, pointer, at, b, totals);
    }
}

/* Keeps every later search out of the blocks at these addresses. */
EXPORT void ortprobe_set_aside(const view *v, search *s, const word *pointers, size_t count) {
    view_refresh(s->v = v);
    for (size_t i = 0; i < count; i++) take(s, block_at(s, pointers[i]));
}

/* Adds each block that the roots reach to its owner's total. A root with no size is a pointer to a block. */
EXPORT void ortprobe_reach(const view *v, search *s, const block *roots, size_t count, total *totals) {
    view_refresh(s->v = v);
    for (size_t i = 0; i < count; i++)
        if (roots[i].size) search_block(s, roots[i], totals);
        else reach(s, roots[i].start, 0, roots[i], totals);
    while (s->head < s->tail) search_block(s, s->queue[s->head++ % QUEUE], totals);
}

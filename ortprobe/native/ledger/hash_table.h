/* Hash tables in the ledger: linear probing, one lock a shard, growing as needed.
 * A record starts with its inverted key. All but shard_for() want the shard's lock held, and a record's
 * address is good until the next insertion or removal. `stride` is a constant at every use. */
#pragma once

#include <string.h>

#include "ledger/spinlock.h"
#include "ledger/storage.h"

/* The header has the shards of all tables in one row. */
enum { ALL_SHARDS = (offsetof(ledger_header, threads) - offsetof(ledger_header, blocks)) / sizeof(shard) };

INLINE shard *shard_at(size_t index) { return (shard *)((char *)ledger + offsetof(ledger_header, blocks)) + index; }

/* Neighbouring addresses share a shard: a thread's allocations stay in few shards and in its own cache. */
INLINE size_t shard_number(u64 key) { return ((key >> 16) * 0x9e3779b97f4a7c15u) >> 56; }

INLINE shard *shard_for(shard *shards, u64 key) {
    /* A handle and its block are locked in turn. A read waits for a write that is a multiple of 4 KiB away. */
    shard *s = &shards[shard_number(key) ^ (shards == ledger->handles)];
    ADDRESS_ONCE(s);
    return s;
}

INLINE u32 table_home(u32 capacity, u64 stored) {
    return (u32)(((stored * 0x9e3779b97f4a7c15u) >> 32) * capacity >> 32);
}

INLINE u64 *table_slot(const shard *s, size_t stride, u32 index) { return (u64 *)((char *)s->slots + index * stride); }

/* The record for `key`, or the empty slot where it belongs. */
INLINE u64 *table_probe(const shard *s, size_t stride, u64 key) {
    u64 *slot = table_slot(s, stride, table_home(s->capacity, ~key)), *end = table_slot(s, stride, s->capacity);
    while (*slot != ~key && *slot) {
        slot += stride / 8;
        if (UNLIKELY(slot == end)) slot = s->slots;
    }
    return slot;
}

INLINE void *table_find(const shard *s, size_t stride, u64 key) {
    if (!s->count) return NULL;
    u64 *slot = table_probe(s, stride, key);
    return *slot ? slot : NULL;
}

INLINE bool table_is_crowded(const shard *s) { return (u64)s->count * 4 >= (u64)s->capacity * 3; }

/* Moves the records that `keep` accepts (all, if it is NULL) to slots of a fitting size. */
bool table_resize(shard *s, size_t stride, bool (*keep)(const void *record));

/* The slot for `key`: its record, or an empty slot to fill and pass to table_commit(). NULL when full. */
INLINE void *table_prepare(shard *s, size_t stride, u64 key) {
    if (UNLIKELY(table_is_crowded(s)) && !table_resize(s, stride, NULL)) return NULL;
    return table_probe(s, stride, key);
}

/* The key goes in last, so that a reader never sees half a record. */
INLINE void table_commit(shard *s, void *record, u64 key) {
    s->count += !*(u64 *)record;
    PUBLISH(*(u64 *)record, ~key);
}

/* Closes the gap by moving later records back. A kill in between can leave one twice; readers drop the copy. */
INLINE void table_remove(shard *s, size_t stride, void *record) {
    u64 *gap = record;
    u32 at = (u32)((size_t)((char *)record - (char *)s->slots) / stride), distance = 0;
    for (;;) {
        PUBLISH(*gap, 0);
        u64 *next;
        u32 home;
        do {
            if (UNLIKELY(++at == s->capacity)) at = 0;
            distance++;
            next = table_slot(s, stride, at);
            if (!*next) goto closed;
            home = table_home(s->capacity, *next);
        } while ((at >= home ? at - home : at + s->capacity - home) < distance);
        memcpy(gap + 1, next + 1, stride - 8);
        PUBLISH(*gap, *next);
        gap = next;
        distance = 0;
    }
closed:
    /* Small shards never shrink: sessions that come and go would resize them each time. */
    if (UNLIKELY(--s->count < s->capacity / 16 && s->capacity * stride > (256 << 10))) table_resize(s, stride, NULL);
}

#define FOR_EACH_RECORD(type, record, s)                                                                               \
    for (type *record = (s)->slots; record && record < (type *)(s)->slots + (s)->capacity; record++)                   \
        if (record->key)

/* Copies the records of `n` shards, each under its lock, and returns how many there are. */
size_t table_copy(shard *shards, size_t n, size_t stride, void *out, size_t room);

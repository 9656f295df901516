#include "ledger/hash_table.h"

enum { PAGE = 4096 };

static size_t bytes_for(size_t capacity, size_t stride) { return (capacity * stride + PAGE - 1) / PAGE * PAGE; }

bool table_resize(shard *s, size_t stride, bool (*keep)(const void *record)) {
    size_t wanted = s->count;
    for (u32 i = 0; keep && i < s->capacity; i++) {
        u64 *record = table_slot(s, stride, i);
        wanted -= *record && !keep(record);
    }
    /* 2.25 slots a record after a resize, 1.33 before the next: 32 to 54 bytes for a heap block. */
    size_t bytes = bytes_for(wanted * 9 / 4 + 4, stride);
    u32 page;
    shard fresh = {.slots = storage_map(bytes, &page), .capacity = (u32)(bytes / stride)};
    if (!fresh.slots) return false;
    for (u32 i = 0; i < s->capacity; i++) {
        u64 *record = table_slot(s, stride, i);
        if (*record && (!keep || keep(record))) memcpy(table_probe(&fresh, stride, ~*record), record, stride);
    }
    u32 old_page = (u32)(s->region >> 32);
    PUBLISH(s->region, (u64)page << 32 | fresh.capacity);
    void *old = s->slots;
    size_t old_bytes = bytes_for(s->capacity, stride);
    s->slots = fresh.slots;
    s->capacity = fresh.capacity;
    s->pages = (u32)(bytes / PAGE);
    s->count = (u32)wanted;
    if (old) storage_unmap(old, old_bytes, old_page);
    return true;
}

size_t table_copy(shard *shards, size_t n, size_t stride, void *out, size_t room) {
    size_t found = 0;
    for (shard *s = shards; s < shards + n; s++) {
        spin_lock(&s->lock);
        for (u32 i = 0; s->count && i < s->capacity; i++) {
            u64 *record = table_slot(s, stride, i);
            if (*record && found++ < room) memcpy((char *)out + (found - 1) * stride, record, stride);
        }
        spin_unlock(&s->lock);
    }
    return found;
}

#include "ledger/handle_table.h"

/* A shard keeps about this many records of ended handles before it drops them rather than grow. */
enum { ENDED_PER_SHARD = 512 };

u32 handles_serial(handle_record *record) {
    static u32 last;
    while (!record->serial) record->serial = ADD(last, 1) & ((1 << 30) - 1);
    return record->serial;
}

static bool worth_keeping(const void *record) {
    const handle_record *r = record;
    return handle_is_held(r) || r->flags & HANDLE_STATIC || (r->flags & HANDLE_NEEDED && !(r->flags & HANDLE_FREED));
}

INLINE_AT_LINK handle_record *handles_prepare(shard *s, u64 key) {
    if (UNLIKELY(table_is_crowded(s))) {
        if (s->count > 2 * s->weight + ENDED_PER_SHARD) table_resize(s, HANDLE, worth_keeping);
        /* In a full ledger a new handle must still replace what is on record for its address. */
        if (table_is_crowded(s) && !table_resize(s, HANDLE, NULL)) return table_find(s, HANDLE, key);
    }
    return (handle_record *)table_probe(s, HANDLE, key);
}

static void count(handle_record *r) {
    r->flags |= HANDLE_COUNTED;
    series_add(r->site, 1, handle_bytes(r));
}

INLINE_AT_LINK void handles_fill(shard *s, handle_record *slot, u64 key, handle_record record) {
    if (UNLIKELY(slot->key && slot->state == HANDLE_LIVE)) handles_uncount(s, slot);
    /* Member by member: a copy of the whole would have to wait for the narrow stores that built it. */
    slot->size = record.size;
    slot->traits = record.traits;
    slot->site = record.site;
    slot->epoch = record.epoch;
    slot->tick = record.tick;
    slot->ended_by = record.ended_by;
    slot->serial = record.serial;
    slot->type = record.type;
    slot->state = record.state;
    slot->flags = record.flags & (u8)~HANDLE_COUNTED;
    slot->needs = record.needs;
    slot->model = record.model;
    slot->model_number = record.model_number;
    slot->at_shutdown = false;
    table_commit(s, slot, key);
    if (record.state != HANDLE_LIVE) return;
    STORE(s->weight, s->weight + 1);
    if (UNLIKELY(record.flags & HANDLE_COUNTED || series_is_eager(record.site, record.epoch))) count(slot);
    else s->uncounted = 1;
}

void handles_store(u64 key, handle_record record) {
    shard *s = shard_for(ledger->handles, key);
    handle_record *slot = handles_prepare(s, key);
    if (slot) handles_fill(s, slot, key, record);
}

void handles_erase(u64 key, handle_record *record) {
    shard *s = shard_for(ledger->handles, key);
    if (record->state == HANDLE_LIVE) handles_uncount(s, record);
    table_remove(s, HANDLE, record);
}

void handles_count_all(void) {
    for (shard *s = ledger->handles; s < ledger->handles + SHARDS; s++) {
        spin_lock(&s->lock);
        if (s->uncounted && s->weight)
            FOR_EACH_RECORD(handle_record, r, s)
                if (r->state == HANDLE_LIVE && !(r->flags & HANDLE_COUNTED)) count(r);
        s->uncounted = 0;
        spin_unlock(&s->lock);
    }
}

#include "ledger/heap_table.h"

enum { OVERHEAD = 32 };

void blocks_age(shard *s, block_record *young) {
    word address = ~young->key;
    block_record *slot = table_prepare(s, BLOCK, address);
    if (slot) {
        /* A record that is still there belongs to a block whose end was not seen. */
        STORE(s->weight, s->weight + block_size(young->packed) - (slot->key ? block_size(slot->packed) : 0));
        slot->packed = young->packed;
        slot->epoch = young->epoch;
        slot->tick = young->tick;
        table_commit(s, slot, address);
    }
    PUBLISH(young->key, 0);
}

block_record blocks_extract_old(shard *s, word address) {
    block_record *slot = table_find(s, BLOCK, address), record = slot ? *slot : (block_record){0};
    if (slot) {
        STORE(s->weight, s->weight - block_size(record.packed));
        table_remove(s, BLOCK, slot);
    }
    return record;
}

bool blocks_peek(word address, block_record *record) {
    shard *s = shard_for(ledger->blocks, address);
    spin_lock(&s->lock);
    block_record *slot = blocks_find(s, address);
    if (slot) *record = *slot;
    spin_unlock(&s->lock);
    return slot;
}

/* Locks the shard with all of its blocks in the hash table. */
static void lock_aged(shard *s) {
    spin_lock(&s->lock);
    size_t first = (size_t)(s - ledger->blocks) * YOUNG_BLOCKS;
    for (size_t i = first; i < first + YOUNG_BLOCKS; i++)
        if (ledger->young[i].record.key) blocks_age(s, &ledger->young[i].record);
}

bool blocks_cover(word address) {
    block_record record;
    bool found = blocks_peek(address, &record);
    for (shard *s = ledger->blocks; s < ledger->blocks + SHARDS && !found; s++) {
        lock_aged(s);
        FOR_EACH_RECORD(block_record, r, s) found |= address - ~r->key < block_size(r->packed);
        spin_unlock(&s->lock);
    }
    return found;
}

static void age_all(void) {
    for (shard *s = ledger->blocks; s < ledger->blocks + SHARDS; s++) {
        lock_aged(s);
        spin_unlock(&s->lock);
    }
}

u64 blocks_footprint(void) {
    age_all();
    u64 total = 0;
    for (shard *s = ledger->blocks; s < ledger->blocks + SHARDS; s++)
        total += LOAD(s->weight) + OVERHEAD * (u64)LOAD(s->count);
    return total;
}

size_t blocks_copy(block_record *out, size_t room) {
    age_all();
    return table_copy(ledger->blocks, SHARDS, BLOCK, out, room);
}

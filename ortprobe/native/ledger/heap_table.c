#include "ledger/heap_table.h"

#include "ledger/series.h"
#include "ledger/tally.h"

int (*heap_sanitizer_owns)(const volatile void *address);

/* `sign` is 1 or -1. Returns the bytes that the record stands for. */
static u64 weigh(shard *s, u64 packed, int sign) {
    u64 bytes = block_size(packed) * block_weight(packed);
    STORE(s->weight, s->weight + (u64)sign * bytes);
    u16 traits = key_of(block_site(packed))->traits;
    /* Atomic, because the blocks lie in every shard. */
    if (traits & TRAIT_CLIENT) ADD(ledger->client_blocks, (u32)sign);
    if (UNLIKELY(bytes >= SMALLEST_TENSOR && self.tally)) tally_add(traits, sign * (int64_t)bytes);
    return bytes;
}

static void uncount(shard *s, const block_record *record) {
    series_remove(block_site(record->packed), block_weight(record->packed), weigh(s, record->packed, -1), record->tick);
}

void blocks_insert_old(shard *s, word address, block_record record) {
    block_record *slot = table_prepare(s, BLOCK, address);
    if (!slot) return;
    /* A record that is still there belongs to a block whose end was not seen. */
    if (slot->key) uncount(s, slot);
    series_add(block_site(record.packed), block_weight(record.packed), weigh(s, record.packed, 1));
    slot->packed = record.packed;
    slot->epoch = record.epoch;
    slot->tick = record.tick;
    table_commit(s, slot, address);
}

void blocks_age(shard *s, block_record *young) {
    blocks_insert_old(s, ~young->key, *young);
    PUBLISH(young->key, 0);
}

void blocks_insert(word address, u64 packed, u32 epoch, u32 tick, bool lasting) {
    shard *s = shard_for(ledger->blocks, address);
    block_record *slot = young_slot(address);
    spin_lock(&s->lock);
    /* Where one block has outlasted its slot, the next will too. Its place in the hash table is seldom in the cache. */
    __builtin_prefetch(table_slot(s, BLOCK, table_home(s->capacity, ~address)), 1);
    if (slot->key && slot->key != ~address) blocks_age(s, slot);
    fill_young(s, slot, address, packed, epoch, tick);
    if (lasting) blocks_age(s, slot);
    spin_unlock(&s->lock);
}

/* All of the clients' blocks are recorded up to this many. So is any block that its record would hardly add to. */
enum { EXACT_CLIENT_BLOCKS = 1 << 15, ALWAYS_RECORDED = 8 << 10 };
/* Beyond that a site gets about this many records for each doubling of its blocks, which is exact to some 3%. Each time
 * that there are another HALVING records, it gets half as many. So there are about 100,000 records at most. */
enum { RECORDS_PER_DOUBLING = 1024, HALVING = 8192 };

/* A block of this site is recorded with a chance of one in 2 to the power of this. */
static u32 sampling_level(u32 site, u64 size) {
    u32 records = LOAD(ledger->client_blocks);
    if (records < EXACT_CLIENT_BLOCKS || size >= ALWAYS_RECORDED) return 0;
    u32 halvings = (records - EXACT_CLIENT_BLOCKS) / HALVING;
    u32 quota = halvings < 31 && RECORDS_PER_DOUBLING >> halvings ? RECORDS_PER_DOUBLING >> halvings : 1;
    u32 times_over = LOAD(site_at(site)->live_count) / quota;
    return times_over ? 31 - (u32)__builtin_clz(times_over) : 0;
}

void blocks_insert_sampled(word address, u64 size, creation created) {
    static __thread u64 dice __attribute__((tls_model("initial-exec")));
    u32 level = sampling_level(created.site, size), epoch = LOAD(ledger->epoch);
    if (level && (dice = mix(dice + 1, address)) >> (64 - level)) return;
    u64 packed = (u64)created.site << BLOCK_SITE_SHIFT | (size < BLOCK_LARGEST ? size : BLOCK_LARGEST);
    if (level) packed |= BLOCK_IS_SAMPLED | (u64)level << BLOCK_LEVEL_SHIFT;
    blocks_insert(address, packed, epoch, created.tick,
                  level || size >= LARGE_BLOCK || series_is_eager(created.site, epoch));
}

block_record blocks_extract_old(shard *s, word address) {
    block_record *slot = table_find(s, BLOCK, address), record = slot ? *slot : (block_record){0};
    if (slot) {
        uncount(s, slot);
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
    if (!s->uncounted) return;
    s->uncounted = 0;
    size_t first = (size_t)(s - ledger->blocks) * YOUNG_BLOCKS;
    for (size_t i = first; i < first + YOUNG_BLOCKS; i++)
        if (ledger->young[i].record.key) blocks_age(s, &ledger->young[i].record);
}

static bool blocks_cover(word address) {
    block_record record;
    bool found = blocks_peek(address, &record);
    for (shard *s = ledger->blocks; s < ledger->blocks + SHARDS && !found; s++) {
        lock_aged(s);
        FOR_EACH_RECORD(block_record, r, s) found |= address - ~r->key < block_size(r->packed);
        spin_unlock(&s->lock);
    }
    return found;
}

void blocks_age_all(void) {
    for (shard *s = ledger->blocks; s < ledger->blocks + SHARDS; s++) {
        lock_aged(s);
        spin_unlock(&s->lock);
    }
}

size_t blocks_copy(block_record *out, size_t room) {
    blocks_age_all();
    return table_copy(ledger->blocks, SHARDS, BLOCK, out, room);
}

INLINE_AT_LINK bool heap_mark(word address, u64 largest, u64 *size) {
    *size = 0;
    if (UNLIKELY(heap_sanitizer_owns)) return heap_sanitizer_owns((void *)address);
    shard *s = shard_for(ledger->blocks, address);
    spin_lock(&s->lock);
    block_record *slot = blocks_find(s, address);
    bool fits = slot && block_size(slot->packed) <= largest;
    if (fits) {
        slot->packed |= BLOCK_IS_HANDLE;
        *size = block_size(slot->packed);
    }
    spin_unlock(&s->lock);
    return fits;
}

bool heap_is_non_handle_block(word address) {
    block_record record;
    return blocks_peek(address, &record) && !(record.packed & BLOCK_IS_HANDLE);
}

bool heap_made_in(u32 call, u32 tick, word address) {
    block_record record;
    return blocks_peek(address, &record) && key_of(block_site(record.packed))->call == call && record.tick == tick;
}

bool heap_contains(word address) {
    return heap_sanitizer_owns ? heap_sanitizer_owns((void *)address) : blocks_cover(address);
}

word heap_block_around(word address) {
    block_record record;
    for (word start = address & ~(word)7; start && address - start < 16384; start -= 8) {
        if (heap_sanitizer_owns ? heap_sanitizer_owns((void *)start) : blocks_peek(start, &record))
            return heap_sanitizer_owns || address - start < block_size(record.packed) ? start : 0;
    }
    return 0;
}

/* The table of heap blocks.
 *
 * Most blocks are freed within microseconds. So each shard keeps its newest in a few slots chosen by address
 * alone, and a block goes into the hash table only when another wants its slot. Blocks in the hash table are
 * counted in their site's series. */
#pragma once

#include "ledger/hash_table.h"
#include "ledger/thread.h"

#define BLOCK sizeof(block_record)

/* From this size on a block is counted at once, which costs little beside filling it. */
enum { LARGE_BLOCK = 64 << 10 };

INLINE u64 block_size(u64 packed) {
    return packed & (UNLIKELY(packed & BLOCK_IS_SAMPLED) ? (1u << BLOCK_LEVEL_SHIFT) - 1 : BLOCK_LARGEST);
}
/* How many blocks its record stands for. */
INLINE u32 block_weight(u64 packed) { return packed & BLOCK_IS_SAMPLED ? 1u << (packed >> BLOCK_LEVEL_SHIFT & 31) : 1; }
INLINE u32 block_site(u64 packed) { return (u32)(packed >> BLOCK_SITE_SHIFT); }
INLINE u8 block_family(u64 packed) { return packed >> BLOCK_FAMILY_SHIFT & 3; }

INLINE block_record *young_slot(word address) {
    block_record *slot = &ledger->young[shard_number(address) * YOUNG_BLOCKS + (address >> 4) % YOUNG_BLOCKS].record;
    ADDRESS_ONCE(slot);
    return slot;
}

/* With the shard's lock held. */
void blocks_age(shard *s, block_record *young);
block_record blocks_extract_old(shard *s, word address);
/* The same for a record that has no young slot. These two also serve the table of arena buffers. */
void blocks_insert_old(shard *s, word address, block_record record);

INLINE void fill_young(shard *s, block_record *slot, word address, u64 packed, u32 epoch, u32 tick) {
    s->uncounted = 1;
    slot->packed = packed;
    slot->epoch = epoch;
    slot->tick = tick;
    PUBLISH(slot->key, ~address);
}

/* Does nothing, and returns false, unless it takes no waiting and no look into the hash table. */
INLINE bool blocks_try_insert(word address, u64 packed, u32 epoch, u32 tick) {
    shard *s = shard_for(ledger->blocks, address);
    block_record *slot = young_slot(address);
    if (UNLIKELY(!spin_try(&s->lock))) return false;
    bool vacant = !slot->key;
    if (LIKELY(vacant)) fill_young(s, slot, address, packed, epoch, tick);
    spin_unlock(&s->lock);
    return vacant;
}

/* `lasting`: count it at once. */
void blocks_insert(word address, u64 packed, u32 epoch, u32 tick, bool lasting);

/* The same for a block that a client took for itself, of which only a sample is kept once there are very many. */
void blocks_insert_sampled(word address, u64 size, creation created);

/* `packed` is 0 if there was none. */
INLINE block_record blocks_extract(word address) {
    shard *s = shard_for(ledger->blocks, address);
    block_record *slot = young_slot(address), record;
    spin_lock(&s->lock);
    if (slot->key == ~address) {
        record = (block_record){0, slot->packed, slot->epoch, slot->tick};
        PUBLISH(slot->key, 0);
    } else {
        block_record old = blocks_extract_old(s, address);
        record = (block_record){0, old.packed, old.epoch, old.tick};
    }
    spin_unlock(&s->lock);
    return record;
}

/* With the shard's lock held. */
INLINE block_record *blocks_find(shard *s, word address) {
    block_record *slot = young_slot(address);
    return slot->key == ~address ? slot : table_find(s, BLOCK, address);
}

bool blocks_peek(word address, block_record *record);
/* Moves every young block to the hash table. */
void blocks_age_all(void);

/* As table_copy(). */
size_t blocks_copy(block_record *out, size_t room);

/* In a program built with a sanitizer the heap is left to it. The functions below then answer from this one. */
extern int (*heap_sanitizer_owns)(const volatile void *address);

/* Marks the block at `address`, if one of at most `largest` bytes starts there, so that handles.c hears of
 * its end. Stores its size. */
bool heap_mark(word address, u64 largest, u64 *size);

/* Whether a block starts at `address` that no known handle accounts for. */
bool heap_is_non_handle_block(word address);

/* Whether a block starts at `address` that this repetition of this call made. */
bool heap_made_in(u32 call, u32 tick, word address);

/* Whether `address` lies in any block. Slow: for suspected misuse only. */
bool heap_contains(word address);

/* The start of the block that holds `address` near its beginning, or 0. */
word heap_block_around(word address);

/* A sample of the memory that is neither ORT's nor a client's: Python's, numpy's, a tokenizer's.
 *
 * It only names the library and the line behind the application's share. So it has a table and sites of its own, which
 * no verdict sees. Only a watched program is sampled. */
#pragma once

#include "calls/call_context.h"
#include "ledger/hash_table.h"

/* A record stands for at least this many bytes. That gives 20 MB to within a tenth, and recording one takes far less
 * time than filling them. */
enum { SAMPLED_BYTES = 128 << 10 };

/* A block is recorded with a chance of one in 2 to the power of its level. */
INLINE u32 application_level(u64 size) {
    return size >= SAMPLED_BYTES ? 0 : (u32)(__builtin_clzll(size | 1) - __builtin_clzll(SAMPLED_BYTES));
}

u64 application_seed(void);

/* Steps of the golden ratio spread evenly over any pattern of allocations, where true chance would leave clumps. */
INLINE bool application_wants(u64 size) {
    if (!watching) return false;
    if (UNLIKELY(!self.dice)) self.dice = application_seed();
    return UNLIKELY(!((self.dice += 0x9e3779b97f4a7c15u) >> 1 >> (63 - application_level(size))));
}

/* `kind` is SITE_APPLICATION, or SITE_SHARED for shared memory. */
void application_add(u8 kind, word address, u64 size, const caller *from);

/* How many records each address may have. Nearly every free finds 0 here, and takes no lock. */
extern u8 application_filter[SHARDS][256];
INLINE u8 *application_count(word address) {
    return &application_filter[shard_number(address)][address * 0x9e3779b97f4a7c15u >> 56];
}

void application_remove(word address);
/* The block or the mapping at `address` is about to go. */
INLINE void application_forget(word address) {
    if (UNLIKELY(LOAD(*application_count(address)))) application_remove(address);
}

/* The site of the block that has all of this range, or 0. Slow. */
u32 application_site_around(word start, u64 size);

/* Gives the text of the thread's Python frames, plus PLACE_IMPORTING. It must be safe inside malloc. */
extern u32 (*application_find_place)(void);
enum { PLACE_IMPORTING = 1 << 28 };

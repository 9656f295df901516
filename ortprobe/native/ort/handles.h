/* Handles: who made each, whether it is still the caller's, and whether a call on it is certainly wrong.
 *
 * A record stays after its handle is released, to recognise a second release. It accuses only if the heap
 * hooks saw the block end and no block has taken its place. An unknown pointer is never an error. */
#pragma once

#include "calls/call_context.h"
#include "ledger/hash_table.h"

#define HANDLE sizeof(handle_record)

/* A key is an address, or one of these tags above a number. */
#define KEY_VENDOR ((u64)1 << 62)
#define KEY_ORPHAN ((u64)2 << 62)
#define KEY_REFERENCE ((u64)3 << 62)

/* The site of the handles of one type that a call makes. */
creation handles_creation(creation of_call, u8 type);

/* `size` is a block's requested size, or 0 if that is not known. `maybe_seen`: a nested call made handles. */
void handles_create(creation of_call, u8 type, u64 key, u64 size, bool maybe_seen);
void handles_borrow(call *c, u8 type, word address, bool is_static);
/* ORT has taken it over. */
void handles_give(call *c, word address);
/* A callback has returned it to ORT, which may or may not free it. */
void handles_return(word address);

/* Returns false if the release is certainly invalid; it has been reported and must not be forwarded. */
bool handles_release(call *c, u8 type, word address, bool may_accuse);
/* Ends a handle about which no accusations are made. */
void handles_end(u64 key);

/* Checks an argument. Returns what is known of it if it is live, else NULL. */
const checked_handle *handles_use(call *c, u8 type, word address, checked_handle *room);

/* The code at `pc` frees this block. If that is certainly no way to end the handle in it, returns the handle's site,
 * and keeps an excused record to stand for all that was never destroyed. `mismatched`: it is no way to end the block.
 */
u32 handles_abandon(word address, word pc, bool mismatched);

/* From the heap hooks; `pc` is the freeing code, 0 if unknown. */
void handles_block_freed(word address, word pc);

/* Locks the handle's shard and finds its record, which may be NULL. handles_unlock() must follow. */
INLINE handle_record *handles_lock(u64 key) {
    shard *s = shard_for(ledger->handles, key);
    spin_lock(&s->lock);
    return table_find(s, HANDLE, key);
}

INLINE void handles_unlock(u64 key, bool changed) {
    shard *s = shard_for(ledger->handles, key);
    if (changed) STORE(s->version, s->version + 1);
    spin_unlock(&s->lock);
}

INLINE bool handle_is_held(const handle_record *r) {
    return r && (r->state == HANDLE_LIVE || r->state == HANDLE_SHARED);
}

/* With the lock held. Writes a record over whatever the key had, and keeps the shard's totals. */
void handles_store(u64 key, handle_record record, bool counts_as_created);
void handles_erase(u64 key, handle_record *record);
u32 handles_serial(handle_record *record);

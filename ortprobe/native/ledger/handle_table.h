/* The table of handles. A record stays after its handle is released, to recognise a second release. */
#pragma once

#include "ledger/hash_table.h"
#include "ledger/series.h"

#define HANDLE sizeof(handle_record)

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
INLINE u64 handle_bytes(const handle_record *r) { return r->traits & TRAIT_DEFERRED ? 0 : r->size; }

/* The rest, but for the last, want the shard's lock held. */

/* Takes a live record out of its shard's total and its site's series. */
INLINE void handles_uncount(shard *s, handle_record *r) {
    STORE(s->weight, s->weight - 1);
    if (UNLIKELY(r->flags & HANDLE_COUNTED)) series_remove(r->site, 1, handle_bytes(r), r->tick);
    r->flags &= (u8)~HANDLE_COUNTED;
}

/* As table_prepare(). */
handle_record *handles_prepare(shard *s, u64 key);
/* Writes a record over whatever that slot had. */
void handles_fill(shard *s, handle_record *slot, u64 key, handle_record record);
/* Both at once. */
void handles_store(u64 key, handle_record record);
void handles_erase(u64 key, handle_record *record);
u32 handles_serial(handle_record *record);

/* Puts every live handle in its site's series. */
void handles_count_all(void);

#include "hooks/application.h"

#include "ledger/heap_table.h"
#include "ledger/moments.h"

/* A count is written under the lock of its shard. */
u8 application_filter[SHARDS][256];
u32 (*application_find_place)(void);

/* Atomic, because every thread counts here. */
static u64 seeds;
static u32 sites, refusals;

u64 application_seed(void) { return mix(mix(0, ADD(seeds, 1)), (word)&self); }

/* A large program has stacks without end, and the log must not fill up with them. Each further thousand halves a new
 * stack's chance, so one that takes much memory still gets its site. */
static bool may_add_site(void) {
    enum { SITES_PER_HALVING = 1024, FREE_HALVINGS = 3 };
    int halvings = (int)(LOAD(sites) / SITES_PER_HALVING) - FREE_HALVINGS;
    if (halvings > 0 && ADD(refusals, 1) % (1u << halvings)) return false;
    return ADD(sites, 1), true;
}

/* With the shard's lock held. `sign` is 1 or -1. */
static void count(word address, u64 packed, int sign) {
    site *s = site_at(block_site(packed));
    u64 bytes = block_size(packed) * block_weight(packed);
    STORE(*application_count(address), (u8)(*application_count(address) + sign));
    /* Atomic, because a site's blocks lie in every shard. */
    ADD(s->live_bytes, (u64)sign * bytes);
    ADD(s->live_count, (u32)sign * block_weight(packed));
}

static u32 site_here(u8 kind, u64 size, const caller *from) {
    u32 (*find)(void) = LOAD(application_find_place), place = find ? find() : 0;
    site_key key = {.kind = kind, .place = place & ~(u32)PLACE_IMPORTING};
    /* What an import takes is that line's, whichever library asks. */
    if (place & PLACE_IMPORTING) key.traits = TRAIT_ONCE, from = NULL;
    u32 known = site_if_known(&key, from);
    /* A large block may be the only one from its stack. */
    return known || !(size >= MEASURED_BLOCK || may_add_site()) ? known : site_for(&key, from);
}

void application_add(u8 kind, word address, u64 size, const caller *from) {
    if (!address || size > BLOCK_LARGEST) return;
    INSIDE_TRACER;
    u32 site = site_here(kind, size, from), level = application_level(size);
    if (!site) return;
    u64 packed = (u64)site << BLOCK_SITE_SHIFT | size | (level ? BLOCK_IS_SAMPLED | (u64)level << BLOCK_LEVEL_SHIFT : 0);
    shard *s = shard_for(ledger->application, address);
    spin_lock(&s->lock);
    block_record *slot = table_prepare(s, BLOCK, address);
    if (slot) {
        /* A record that is still there belongs to a block whose end was not seen. */
        if (slot->key) count(address, slot->packed, -1);
        count(address, slot->packed = packed, 1);
        table_commit(s, slot, address);
    }
    spin_unlock(&s->lock);
}

void application_remove(word address) {
    INSIDE_TRACER;
    shard *s = shard_for(ledger->application, address);
    spin_lock(&s->lock);
    block_record *slot = table_find(s, BLOCK, address);
    u64 packed = slot ? slot->packed : 0;
    if (slot) count(address, packed, -1), table_remove(s, BLOCK, slot);
    spin_unlock(&s->lock);
    if (packed) moments_before_free(address, packed);
}

u32 application_site_around(word start, u64 size) {
    INSIDE_TRACER;
    u32 found = 0;
    for (shard *s = ledger->application; s < ledger->application + SHARDS && !found; s++) {
        spin_lock(&s->lock);
        FOR_EACH_RECORD(block_record, r, s)
            if (~r->key <= start && start + size <= ~r->key + block_size(r->packed)) found = block_site(r->packed);
        spin_unlock(&s->lock);
    }
    return found;
}

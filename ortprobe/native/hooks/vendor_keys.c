#include "hooks/vendor_keys.h"

#include "ort/handles.h"

enum { HANDLE_BITS = VENDOR_HANDLE_BITS, TYPE_SHIFT = 54, TAG_SHIFT = 62, BATCH = 128 };

/* For each type, a bit for each scope that has had one. Atomic, and bits are only ever set. */
static u64 scopes_used[UINT8_MAX + 1];

static u64 key_in(u8 type, u8 scope, word handle) {
    /* A hash is odd, so that the scan does not take it for a block's address. */
    u64 number = handle >> HANDLE_BITS ? mix(0, handle) >> (64 - HANDLE_BITS) | 1 : handle;
    return KEY_VENDOR | (u64)type << TYPE_SHIFT | (u64)scope << HANDLE_BITS | number;
}

u64 vendor_key(u8 type, word handle) { return key_in(type, NO_SCOPE, handle); }

static void end_in(u64 scopes, u8 type, word handle) {
    for (; scopes; scopes &= scopes - 1) handles_end(key_in(type, (u8)__builtin_ctzll(scopes), handle));
}

u64 vendor_new_key(u8 type, u8 scope, word handle) {
    u64 own = (u64)1 << scope, used = LOAD(scopes_used[type]);
    if (!(used & own)) __atomic_fetch_or(&scopes_used[type], own, __ATOMIC_RELAXED);
    /* If another scope has this handle, its end was not seen. */
    end_in(used & ~own, type, handle);
    return key_in(type, scope, handle);
}

void vendor_end(u8 type, word handle) { end_in(LOAD(scopes_used[type]), type, handle); }

/* Accepts a key if its bits under `mask` lie in a range. */
typedef struct {
    u64 mask, first, count;
} key_filter;

/* Keys are collected first, because handles_end() takes the shard's lock and moves records. */
static size_t collect(shard *s, key_filter wanted, u64 *keys) {
    size_t found = 0;
    spin_lock(&s->lock);
    FOR_EACH_RECORD(handle_record, record, s) {
        if ((~record->key & wanted.mask) - wanted.first < wanted.count) keys[found++] = ~record->key;
        if (found == BATCH) break;
    }
    spin_unlock(&s->lock);
    return found;
}

static void end_all(key_filter wanted) {
    u64 keys[BATCH];
    for (shard *s = ledger->handles; s < ledger->handles + LENGTH(ledger->handles); s++)
        for (size_t found = BATCH; found == BATCH;) {
            found = collect(s, wanted, keys);
            for (size_t i = 0; i < found; i++) handles_end(keys[i]);
        }
}

#define SCOPE_MASK ((u64)(SCOPE_COUNT - 1) << HANDLE_BITS)

void vendor_end_range(u8 type, word start, word length) {
    word limit = (word)1 << HANDLE_BITS;
    if (start >= limit || !length) vendor_end(type, start);
    else end_all((key_filter){~SCOPE_MASK, vendor_key(type, start), length < limit - start ? length : limit - start});
}

void vendor_end_scope(u8 scope) { end_all((key_filter){(u64)3 << TAG_SHIFT | SCOPE_MASK, key_in(0, scope, 0), 1}); }

#include "ort/handles.h"

#include "ledger/heap_table.h"
#include "ledger/tally.h"
#include "linker/modules.h"
#include "ort/allocator_struct.h"
#include "ort/arena.h"
#include "ort/refcounts.h"
#include "ort/release_order.h"
#include "ort/rules.h"
#include "ort/sessions.h"

/* A heap block this much larger than the request is an arena's region, not the block itself. */
enum { PADDING = 4096, LONGEST_NAME = 65536 };

/* ORT's allocator objects have a vtable pointer ahead of the OrtAllocator that callers see. */
enum { ALLOCATOR_OFFSET = sizeof(word) };

INLINE bool mark(u8 type, word address, u64 largest, u64 *size) {
    return heap_mark(address, largest, size) ||
           (type == TYPE_ALLOCATOR && heap_mark(address - ALLOCATOR_OFFSET, largest, size));
}

INLINE bool is_shutting_down(void) { return LOAD(ledger->status) & STATUS_EXITING; }

/* With the lock held: the caller no longer has to release it. */
INLINE void retire(word address, handle_record *record, u8 state, u32 by) {
    handles_uncount(shard_for(ledger->handles, address), record);
    record->ended_by = by;
    record->state = state;
    record->at_shutdown = is_shutting_down();
    record->needs = 0;
}

/* After the lock is dropped, with the record as it was. */
INLINE void note_end(const handle_record *was) {
    if (UNLIKELY(was->model_number)) sessions_note_end(was);
    if (UNLIKELY(was->needs)) order_drop(was);
}

/* For what stays although its address has gone to another, as the leaked blocks of an arena that died do. */
static COLD void keep_as_orphan(handle_record record) {
    static u64 last;
    u64 key = KEY_ORPHAN | ADD(last, 1);
    handles_lock(key);
    handles_store(key, record);
    handles_unlock(key, true);
}

INLINE void create(creation of_call, u8 type, u64 key, u64 size, bool maybe_seen) {
    creation created = handles_creation(of_call, type);
    if (UNLIKELY(!created.site)) return;
    bool is_block = type == TYPE_ALLOCATOR_BLOCK;
    u64 block_size = 0, largest = !is_block ? UINT64_MAX : size ? size + PADDING : LONGEST_NAME;
    bool backed = key < KEY_VENDOR && mark(type, key, largest, &block_size);
    /* A reading of the memory has only what is counted. */
    u8 flags = backed ? HANDLE_BACKED : key >= KEY_VENDOR && size ? HANDLE_COUNTED : 0;
    shard *s = shard_for(ledger->handles, key);
    spin_lock(&s->lock);
    handle_record *found = handles_prepare(s, key), old;
    bool taken = found && found->key && found->state == HANDLE_LIVE;
    if (UNLIKELY(taken)) old = *found;
    /* A nested call made it and this one passes it on: one handle, and now this caller's. */
    bool same = taken && maybe_seen && old.type == type;
    if (LIKELY(found && !same)) calls_tick(created.site);
    if (LIKELY(found))
        handles_fill(s, found, key,
                     (handle_record){.size = is_block && !size ? block_size : size,
                                     .site = created.site,
                                     .epoch = LOAD(ledger->epoch),
                                     .tick = created.tick,

                                     .type = type,
                                     .state = HANDLE_LIVE,
                                     .flags = flags});
    handles_unlock(key, true);
    if (LIKELY(!taken || same)) return;
    if (old.type == TYPE_ALLOCATOR_BLOCK && !(old.flags & HANDLE_BACKED)) keep_as_orphan(old);
    else note_end(&old);
}

void handles_create(creation of_call, u8 type, u64 key, u64 size, bool maybe_seen) {
    create(of_call, type, key, size, maybe_seen);
}

INLINE_AT_LINK void handles_create_object(creation of_call, u8 type, word address) {
    if (UNLIKELY(type == TYPE_ALLOCATOR_BLOCK || type == TYPE_ALLOCATOR || address >= KEY_VENDOR))
        handles_create(of_call, type, address, 0, false);
    else create(of_call, type, address, 0, false);
}

void handles_borrow(call *c, u8 type, word address, bool is_static) {
    creation created = handles_creation((creation){call_site(c), 0}, type);
    u64 size;
    u8 flags = (mark(type, address, UINT64_MAX, &size) ? HANDLE_BACKED : 0) | (is_static ? HANDLE_STATIC : 0);
    handle_record *found = handles_lock(address);
    bool news = created.site && !handle_is_held(found) && !(found && found->state == HANDLE_GIVEN) &&
                !(found && found->state == HANDLE_BORROWED && found->site == created.site && found->flags == flags);
    if (news)
        handles_store(address,
                      (handle_record){.site = created.site, .type = type, .state = HANDLE_BORROWED, .flags = flags});
    handles_unlock(address, news);
}

void handles_give(call *c, word address) {
    u32 by = call_site(c);
    handle_record *found = handles_lock(address), was = {0};
    if (found && found->state == HANDLE_LIVE) {
        was = *found;
        /* ORT will hand a block back to its allocator, which is then no second release. */
        if (was.type == TYPE_ALLOCATOR_BLOCK) handles_erase(address, found);
        else retire(address, found, HANDLE_GIVEN, by);
    }
    handles_unlock(address, true);
    if (was.needs) order_drop(&was);
}

void handles_return(word address) {
    handle_record *found = handles_lock(address);
    if (found && found->state == HANDLE_LIVE) found->flags |= HANDLE_RETURNED;
    handles_unlock(address, false);
}

void handles_end(u64 key) {
    handle_record *found = handles_lock(key), was = {0};
    if (found) {
        was = *found;
        handles_erase(key, found);
    }
    handles_unlock(key, true);
    if (was.state != HANDLE_LIVE) return;
    note_end(&was);
    u16 traits = key_of(was.site)->traits;
    if (!(traits & TRAIT_REGION)) return;
    if (self.tally) tally_add(traits, -(int64_t)was.size);
    arena_remove_region(key & (((u64)1 << VENDOR_HANDLE_BITS) - 1), was.size);
}

/* Its block was freed, and nothing lives there now. If something does, the record has no more to say. */
static bool certainly_gone(word address, const handle_record *r) {
    if (r->state != HANDLE_RELEASED || !(r->flags & HANDLE_FREED) || storage_is_full()) return false;
    if (!heap_contains(address) && !(r->type == TYPE_ALLOCATOR && heap_contains(address - ALLOCATOR_OFFSET)))
        return true;
    handle_record *found = handles_lock(address);
    if (found && found->state == HANDLE_RELEASED) handles_erase(address, found);
    handles_unlock(address, true);
    return false;
}

/* Programs make allocators of their own, in memory that is not recorded. */
static bool may_be_programs_own(u8 type, word address) {
    return type == TYPE_ALLOCATOR && !allocators_is_runtimes(address);
}

static COLD bool judge_release(call *c, u8 type, word address, const handle_record *r) {
    u8 kind = 0;
    u32 other = r->site;
    if (handle_is_held(r)) {
        if (r->flags & HANDLE_BACKED || !heap_is_non_handle_block(address)) kind = SITE_WRONG_RELEASE;
    } else if (r->type != type) return true;
    else if (r->state == HANDLE_BORROWED) {
        /* After an attach, its owner may have had it from a call that was not seen. */
        bool is_lent = !storage_is_for_attaching() && !heap_is_non_handle_block(address);
        if (r->flags & HANDLE_BACKED || is_lent) kind = SITE_BORROWED_RELEASE;
    } else if (r->state == HANDLE_GIVEN ? r->flags & HANDLE_BACKED : certainly_gone(address, r)) {
        kind = r->flags & HANDLE_LENT ? SITE_BORROWED_RELEASE : SITE_DOUBLE_RELEASE;
        other = r->flags & HANDLE_LENT ? r->site : r->ended_by;
    }
    if (!kind || storage_is_full()) return true;
    site_misuse(kind, r->type, r->site, call_site(c), other, 0);
    handle_record *found = handles_lock(address);
    if (found && kind == SITE_WRONG_RELEASE) found->flags |= HANDLE_EXCUSED;
    handles_unlock(address, false);
    return false;
}

/* With the lock held, which it drops. */
static __attribute__((noinline)) bool release_any(call *c, u8 type, word address, bool may_accuse,
                                                  handle_record *found) {
    u32 by = c ? c->site : 0;
    handle_record was = *found;
    bool fits = was.type == type && was.state == HANDLE_LIVE;
    if (LIKELY(fits && c && !c->outer)) self.releasing = was.site;
    if (LIKELY(fits)) retire(address, found, HANDLE_RELEASED, by);
    /* Saves a second look-up when the block goes. Should it stay, certainly_gone() will still find it. */
    if (fits && c && (was.flags & (HANDLE_BACKED | HANDLE_NEEDED)) == HANDLE_BACKED) {
        found->flags = HANDLE_FREED;
        c->released = address;
    }
    handles_unlock(address, fits);
    if (LIKELY(fits)) {
        if (UNLIKELY(was.needs)) order_check(c, &was, true);
        note_end(&was);
        return true;
    }
    if (was.type != type || was.state != HANDLE_SHARED) return !may_accuse || judge_release(c, type, address, &was);
    references_drop(c, address);
    return true;
}

INLINE_AT_LINK bool handles_release(call *c, u8 type, word address, bool may_accuse) {
    u32 by = c ? call_site(c) : 0;
    shard *s = shard_for(ledger->handles, address);
    spin_lock(&s->lock);
    handle_record *found = table_find(s, HANDLE, address);
    if (UNLIKELY(!found)) {
        /* Atomic, because threads release in different shards. */
        if (c && ledger->inherits_from) ADD(ledger->inherited_releases[type], 1);
        return spin_unlock(&s->lock), true;
    }
    if (UNLIKELY(!c || c->outer || found->type != type || found->state != HANDLE_LIVE ||
                 found->flags != HANDLE_BACKED || found->needs || found->model_number))
        return release_any(c, type, address, may_accuse, found);
    /* What release_any() comes to for a young handle that has no links. */
    self.releasing = found->site;
    c->released = address;
    STORE(s->weight, s->weight - 1);
    found->ended_by = by;
    found->state = HANDLE_RELEASED;
    found->at_shutdown = is_shutting_down();
    found->flags = HANDLE_FREED;
    STORE(s->version, s->version + 1);
    spin_unlock(&s->lock);
    return true;
}

static __attribute__((noinline)) const checked_handle *check(call *c, u8 type, word address, checked_handle *memo,
                                                             checked_handle *room) {
    shard *s = shard_for(ledger->handles, address);
    handle_record *found = handles_lock(address), r = found && found->type == type ? *found : (handle_record){0};
    u32 version = s->version;
    handles_unlock(address, false);
    if (UNLIKELY(r.state == HANDLE_RELEASED)) {
        if (!may_be_programs_own(type, address) && certainly_gone(address, &r))
            site_misuse(SITE_USE_AFTER_RELEASE, type, r.site, call_site(c), r.ended_by,
                        r.flags & HANDLE_LENT ? TRAIT_LENT : 0);
        return NULL;
    }
    if (UNLIKELY(r.needs)) {
        order_check(c, &r, false);
        memo = room;
    }
    u32 origin = handle_is_held(&r) ? site_at(key_of(r.site)->call)->origin : 0;
    *memo = (checked_handle){~address, version, origin, r.traits, type, r.flags & HANDLE_BACKED};
    return origin ? memo : NULL;
}

/* Handles that many threads share, such as an allocator or a session, are checked without the lock. */
INLINE_AT_LINK const checked_handle *handles_use(call *c, u8 type, word address, checked_handle *room) {
    if (UNLIKELY(!self.scratch)) return check(c, type, address, room, room);
    checked_handle *memo = &self.scratch->checked[(address >> 4) % LENGTH(self.scratch->checked)];
    u32 version = LOAD(shard_for(ledger->handles, address)->version);
    if (LIKELY(memo->key == ~address && memo->version == version && memo->type == type))
        return memo->origin ? memo : NULL;
    return check(c, type, address, memo, room);
}

u32 handles_abandon(word address, word pc, bool mismatched) {
    u32 by = module_flags_at(pc);
    if (by & (MODULE_RUNTIME | MODULE_SYSTEM | MODULE_INTERPRETER)) return 0;
    handle_record *found = handles_lock(address), was = found ? *found : (handle_record){0};
    handles_unlock(address, false);
    if (was.state != HANDLE_LIVE || !(was.flags & HANDLE_BACKED)) return 0;
    bool runtimes_object = was.type < TYPE_COUNT && was.type != TYPE_ALLOCATOR_BLOCK && was.type != TYPE_ALLOCATOR;
    /* Providers are built from ORT's own sources, and may know how to destroy its objects. */
    if (!mismatched && (!runtimes_object || by & MODULE_OWNED || working_for_runtime())) return 0;
    was.flags = HANDLE_EXCUSED;
    was.needs = 0;
    if (runtimes_object) keep_as_orphan(was);
    return was.site;
}

void handles_block_freed(word address, word pc) {
    handle_record *found = handles_lock(address);
    if (UNLIKELY(!found || !(found->flags & HANDLE_BACKED))) {
        handles_unlock(address, false);
        found = handles_lock(address += ALLOCATOR_OFFSET);
        if (found && found->type != TYPE_ALLOCATOR) found = NULL;
    }
    if (!found || !(found->flags & HANDLE_BACKED) || found->state == HANDLE_SHARED) {
        handles_unlock(address, false);
        return;
    }
    handle_record was = *found;
    bool live = was.state == HANDLE_LIVE;
    found->flags &= (u8)~HANDLE_BACKED;
    if (was.state == HANDLE_BORROWED) {
        found->ended_by = self.call ? self.call->site : 0;
        found->state = HANDLE_RELEASED;
        found->flags = HANDLE_FREED | HANDLE_LENT;
    }
    /* An allocator's block that ORT frees by itself went down with its arena: the caller still never freed it. */
    else if (live && was.type == TYPE_ALLOCATOR_BLOCK && (!pc || module_flags_at(pc) & MODULE_RUNTIME))
        live = false;
    else {
        if (live) retire(address, found, HANDLE_RELEASED, was.ended_by = self.call ? self.call->site : 0);
        found->state = HANDLE_RELEASED;
        found->flags |= HANDLE_FREED;
    }
    handles_unlock(address, true);
    if (UNLIKELY(live)) note_end(&was);
    if (UNLIKELY(was.flags & HANDLE_NEEDED)) order_break(was.serial, was.ended_by);
}

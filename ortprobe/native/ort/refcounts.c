#include "ort/refcounts.h"

#include "ledger/handle_table.h"
#include "ledger/heap_table.h"
#include <pthread.h>

/* How many of the newest references a release is compared with, besides the oldest. */
enum { CANDIDATES = 16 };

/* Keeps a count and its numbered records in step. Counted handles are rare. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void references_restart(void) { mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

static u64 reference_key(u32 serial, u64 number) { return KEY_REFERENCE | (u64)serial << 32 | number; }

static void put(u64 key, handle_record record) {
    handles_lock(key);
    handles_store(key, record);
    handles_unlock(key, true);
}

static handle_record get(u64 key, bool erase) {
    handle_record *found = handles_lock(key), record = found ? *found : (handle_record){0};
    if (found && erase) handles_erase(key, found);
    handles_unlock(key, erase);
    return record;
}

void references_add(call *c, u8 type, u64 key) {
    creation created = handles_creation(call_creation(c), type);
    if (!created.site) return;
    handle_record reference = {
        .site = created.site, .epoch = LOAD(ledger->epoch), .tick = created.tick, .type = type, .state = HANDLE_LIVE};
    u64 size;
    bool backed = key < KEY_VENDOR && heap_mark(key, UINT64_MAX, &size);
    pthread_mutex_lock(&mutex);
    handle_record *found = handles_lock(key), shared = reference;
    /* References that were never seen may have kept the object alive since the last one that was. */
    if (found && found->type == type && !(found->flags & HANDLE_FREED)) shared = *found;
    shared.state = HANDLE_SHARED;
    shared.flags |= backed ? HANDLE_BACKED : 0;
    u64 slot = reference_key(handles_serial(&shared), shared.size++);
    handles_store(key, shared);
    handles_unlock(key, true);
    calls_tick(created.site);
    put(slot, reference);
    pthread_mutex_unlock(&mutex);
}

/* References are interchangeable, so which one a release ends is a choice. ortprobe's helpers end their own, and a
 * static's is the last to go. Otherwise a window must not be blamed for an older reference, and a function tends to
 * release what it made. */
static u64 likeness(const handle_record *reference, const site_key *release) {
    if (!reference->site) return 0;
    const site_key *creation = key_of(key_of(reference->site)->call);
    u16 differences = creation->traits ^ release->traits;
    return (u64) !(differences & TRAIT_HELPER) << 41 | (u64) !(differences & TRAIT_ONCE) << 40 |
           (u64)(watching ? 0 : reference->epoch) << 1 | (creation->depth == release->depth);
}

void references_drop(call *c, u64 key) {
    u32 by = call_site(c);
    if (!by) return;
    pthread_mutex_lock(&mutex);
    handle_record *shared = handles_lock(key);
    bool held = shared && shared->state == HANDLE_SHARED;
    u32 serial = held ? shared->serial : 0;
    u64 last = held ? --shared->size : 0;
    if (held && !last) {
        shared->state = HANDLE_RELEASED;
        shared->ended_by = by;
    }
    handles_unlock(key, true);
    if (held) {
        u64 chosen = 0, best = 0;
        for (u64 i = 0; i <= last; i = last - i > CANDIDATES ? last - CANDIDATES + 1 : i + 1) {
            handle_record candidate = get(reference_key(serial, i), false);
            if (likeness(&candidate, key_of(by)) <= best) continue;
            best = likeness(&candidate, key_of(by));
            chosen = i;
        }
        handle_record ended = get(reference_key(serial, chosen), true);
        if (!c->outer) self.releasing = ended.site;
        if (chosen != last) put(reference_key(serial, chosen), get(reference_key(serial, last), true));
    }
    pthread_mutex_unlock(&mutex);
}

#include "ort/arena.h"

#include <pthread.h>
#include <stdlib.h>

#include "ledger/late.h"
#include "ledger/os_table.h"
#include "ort/api_table.h"
#include "ort/handles.h"
#include "ort/rules.h"

enum { ARENA_ALLOCATOR = 1, DEFAULT_MEMORY = 0 };

/* Keeps a session from being released while it is measured. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void arena_restart(void) { mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

static word api(int runtime, int slot, word first, word second, word third) {
    return ((word(*)(word, word, word))runtimes_function(runtime, slot))(first, second, third);
}

static bool succeeded(int runtime, word status) {
    if (status) api(runtime, SLOT_RELEASE_STATUS, status, 0, 0);
    return !status;
}

static u64 bytes_in_use(word session, int runtime) {
    if (!runtimes_function(runtime, SLOT_ALLOCATOR_GET_STATS)) return 0;
    INSIDE_TRACER;
    word info, allocator, stats;
    u64 bytes = 0;
    if (!succeeded(runtime, api(runtime, SLOT_CREATE_CPU_MEMORY_INFO, ARENA_ALLOCATOR, DEFAULT_MEMORY, (word)&info)))
        return 0;
    if (succeeded(runtime, api(runtime, SLOT_CREATE_ALLOCATOR, session, info, (word)&allocator))) {
        if (succeeded(runtime, api(runtime, SLOT_ALLOCATOR_GET_STATS, allocator, (word)&stats, 0))) {
            const char *text = (const char *)api(runtime, SLOT_GET_KEY_VALUE, stats, (word) "InUse", 0);
            bytes = text ? strtoull(text, NULL, 10) : 0;
            api(runtime, SLOT_RELEASE_KEY_VALUE_PAIRS, stats, 0, 0);
        }
        api(runtime, SLOT_RELEASE_ALLOCATOR, allocator, 0, 0);
    }
    api(runtime, SLOT_RELEASE_MEMORY_INFO, info, 0, 0);
    return bytes;
}

static void stop_rising(site *s) {
    spin_lock(&s->late_lock);
    s->late.rises = 0;
    spin_unlock(&s->late_lock);
}

/* A new size counts as the old one given back, which is how late.c comes to see it rising. */
static void measure(word session, int runtime) {
    u64 bytes = bytes_in_use(session, runtime);
    system_record *r = table_find(system_lock(), SYSTEM, system_key(SITE_ARENA, session));
    if (r && r->size != bytes) {
        late_note(r->site, r->epoch - 1, r->tick, r->size, 0);
        /* The calls double from one measurement to the next, and so do the steps of what grows with them. */
        u64 step = bytes > r->size && r->size ? bytes - r->size : 0;
        if (10 * step < 13 * (u64)r->step) stop_rising(site_at(r->site));
        r->step = step < UINT32_MAX ? (u32)step : UINT32_MAX;
        r->size = bytes;
        r->tick = LOAD(site_at(site_at(r->site)->clock)->ticks);
    }
    system_unlock();
}

void arena_before_run(call *c, word session, int runtime) {
    u32 tick = call_creation(c).tick;
    if (watching && !(tick & (tick - 1))) measure(session, runtime);
}

void arena_after_first_run(call *c, word session, int runtime) {
    if (!runtimes_function(runtime, SLOT_ALLOCATOR_GET_STATS)) return;
    creation created = call_creation(c);
    /* A session that was not seen created might be released unseen. */
    handle_record *found = handles_lock(session);
    bool first = handle_is_held(found) && !(found->traits & TRAIT_HAS_RUN);
    if (first) found->traits |= TRAIT_HAS_RUN;
    handles_unlock(session, first);
    if (!first || !created.site) return;
    created.site = site_for(&(site_key){.kind = SITE_ARENA, .call = created.site}, NULL);
    system_add(SITE_ARENA, session, &(system_record){.extra = (u64)runtime}, created);
}

/* If the bytes had been rising and have since been given back, it was a burst and no growth. */
static void reconsider(word session) {
    system_record *r = table_find(system_lock(), SYSTEM, system_key(SITE_ARENA, session)),
                  was = r ? *r : (system_record){0};
    system_unlock();
    if (!r || !site_at(was.site)->late.rises || 2 * bytes_in_use(session, (int)was.extra) >= was.size) return;
    site *s = site_at(was.site);
    spin_lock(&s->late_lock);
    s->late.bytes = 0;
    s->late.count = 0;
    spin_unlock(&s->late_lock);
}

void arena_forget(word session) {
    pthread_mutex_lock(&mutex);
    if (watching) reconsider(session);
    system_remove(SITE_ARENA, session);
    pthread_mutex_unlock(&mutex);
}

void arena_measure_all(void) {
    pthread_mutex_lock(&mutex);
    for (word previous = 0;;) {
        word session = 0;
        int runtime = 0;
        shard *s = system_lock();
        FOR_EACH_RECORD(system_record, r, s)
            if (system_kind(r) == SITE_ARENA && system_number(r) > previous &&
                (!session || system_number(r) < session)) {
                session = system_number(r);
                runtime = (int)r->extra;
            }
        system_unlock();
        if (!session) break;
        measure(previous = session, runtime);
    }
    pthread_mutex_unlock(&mutex);
}

#include "ledger/intern.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

/* Guards the index and the log's end. Only the first sight of a stack comes here. A fork may come at any
 * moment, so the child builds its index anew. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static u32 *index_slots;
static size_t index_capacity, index_count;

static const void *key_bytes(const log_entry *entry) { return (const char *)(entry + 1) + entry->state_size; }

static u32 units(u16 state_size, u32 key_size) {
    return (u32)((sizeof(log_entry) + state_size + key_size + LOG_UNIT - 1) / LOG_UNIT);
}

static u32 *slot_for(u16 type, const void *key, u32 size) {
    u64 hash = type;
    for (u32 at = 0; at < size; at += 8) {
        u64 part = 0;
        memcpy(&part, (const char *)key + at, size - at < 8 ? size - at : 8);
        hash = mix(hash, part);
    }
    for (;; hash++) {
        u32 *slot = &index_slots[hash & (index_capacity - 1)];
        if (!*slot) return slot;
        const log_entry *entry = entry_at(*slot);
        if (entry->type == type && entry->key_size == size && !memcmp(key_bytes(entry), key, size)) return slot;
    }
}

static bool make_room(void) {
    if (index_count * 2 < index_capacity) return true;
    size_t old_capacity = index_capacity, capacity = old_capacity ? old_capacity * 4 : 1 << 14;
    u32 *old = index_slots, *fresh = storage_private(capacity * sizeof *fresh);
    if (!fresh) {
        storage_give_up(ENOMEM);
        return false;
    }
    index_slots = fresh;
    index_capacity = capacity;
    for (size_t i = 0; i < old_capacity; i++) {
        const log_entry *entry = entry_at(old[i]);
        if (old[i]) *slot_for(entry->type, key_bytes(entry), entry->key_size) = old[i];
    }
    if (old) munmap(old, old_capacity * sizeof *old);
    return true;
}

static u32 append(u16 type, u16 state_size, const void *key, u32 key_size, void (*prepare)(u32, void *),
                  void *context) {
    u32 id = ledger->log_used, end = id + units(state_size, key_size);
    if (!storage_reserve_log((size_t)end * LOG_UNIT)) return 0;
    log_entry *entry = entry_at(id);
    memset(entry, 0, (size_t)(end - id) * LOG_UNIT);
    *entry = (log_entry){type, state_size, key_size};
    memcpy((void *)key_bytes(entry), key, key_size);
    if (prepare) prepare(id, context);
    PUBLISH(ledger->log_used, end);
    return id;
}

u32 intern_entry(u16 type, u16 state_size, const void *key, u32 key_size, void (*prepare)(u32, void *), void *context) {
    pthread_mutex_lock(&mutex);
    u32 *slot = make_room() ? slot_for(type, key, key_size) : NULL;
    if (slot && !*slot && (*slot = append(type, state_size, key, key_size, prepare, context))) index_count++;
    u32 id = slot ? *slot : 0;
    pthread_mutex_unlock(&mutex);
    return id;
}

u32 intern_append(u16 type, const void *bytes, u32 size) {
    pthread_mutex_lock(&mutex);
    u32 id = append(type, 0, bytes, size, NULL, NULL);
    pthread_mutex_unlock(&mutex);
    return id;
}

u32 intern_text(const char *text) { return intern_entry(ENTRY_TEXT, 0, text, (u32)strlen(text), NULL, NULL); }

u32 intern_module(const char *path, u32 flags) {
    u32 id = intern_entry(ENTRY_MODULE, 8, path, (u32)strlen(path), NULL, NULL);
    /* Atomic, because flags only accumulate: a library may come back in another role. */
    if (id) __atomic_fetch_or((u32 *)((log_entry *)entry_at(id) + 1), flags, __ATOMIC_RELAXED);
    return id;
}

u8 intern_type(const char *resource, const char *release) {
    handle_type wanted = {intern_text(resource), intern_text(release)};
    pthread_mutex_lock(&mutex);
    int i = 1;
    while (i < MAX_TYPES && ledger->types[i].resource && ledger->types[i].resource != wanted.resource) i++;
    if (i == MAX_TYPES) i = 0;
    else if (!ledger->types[i].resource) ledger->types[i] = wanted;
    pthread_mutex_unlock(&mutex);
    return (u8)i;
}

void intern_lock(void) { pthread_mutex_lock(&mutex); }
void intern_unlock(void) { pthread_mutex_unlock(&mutex); }

void intern_visit_sites(void (*visit)(site *)) {
    for (size_t i = 0; i < index_capacity; i++)
        if (index_slots[i] && site_at(index_slots[i])->entry.type == ENTRY_SITE) visit(site_at(index_slots[i]));
}

void intern_adopt(void) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    index_slots = NULL;
    index_capacity = index_count = ledger->last_counted = 0;
    for (u32 id = sizeof *ledger / LOG_UNIT; id < ledger->log_used && make_room(); index_count++) {
        log_entry *entry = entry_at(id);
        if (entry->type != ENTRY_SAMPLE) *slot_for(entry->type, key_bytes(entry), entry->key_size) = id;
        if (entry->type == ENTRY_SITE) {
            site *s = site_at(id);
            *s = (site){.entry = s->entry, .clock = s->clock, .origin = s->origin, .previous = s->previous};
            if (site_is_counted(key_of(id))) ledger->last_counted = id;
        }
        id += units(entry->state_size, entry->key_size);
    }
}

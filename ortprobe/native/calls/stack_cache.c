#include "calls/stack_cache.h"

#include <string.h>

#include "ledger/thread.h"
#include "linker/modules.h"

enum { CACHE_SIZE = 1 << 17, WAYS = 8, ID_BITS = 24, IGNORED = 1 };

/* 40 bits of a raw stack's hash above its site. One word each, so threads share it without a lock. */
static u64 cache[CACHE_SIZE] __attribute__((aligned(64)));
u64 site_salt = 0x9e3779b97f4a7c15u;

typedef union {
    site_key key;
    u64 words[sizeof(site_key) / 8 + MAX_FRAMES];
} full_key;

void sites_forget_addresses(void) { ADD(site_salt, 0x632be59bd9b4e019u); }

u64 site_frame(word pc) {
    const module *m = module_at(pc - 1);
    return m ? (u64)LOAD(m->id) << OFFSET_BITS | (pc - 1 - m->base) : 0;
}

/* The memory of Python, the JVM or .NET is not ORT's, even when a callback allocates it in the middle of a call. */
static bool is_a_languages(const word *pcs, int depth) {
    for (int i = 0; i < depth; i++) {
        const module *m = module_at(pcs[i] - 1);
        if (!m) return true; /* generated code */
        u32 flags = LOAD(m->flags);
        if (flags & (MODULE_OWNED | MODULE_RUNTIME | MODULE_CLIENT)) return false;
        if (flags & (MODULE_INTERPRETER | MODULE_FFI | MODULE_EXTENSION)) return true;
        if (m->serves_a_language && !(flags & MODULE_PROGRAM)) return true;
    }
    return false;
}

static void prepare(u32 id, void *origin) {
    const site_key *key = key_of(id);
    site *s = site_at(id);
    s->clock = key->call ? site_at(key->call)->clock : key->kind == SITE_CALL ? id : ledger->any_call;
    s->origin = *(u32 *)origin ? *(u32 *)origin : id;
    if (!site_is_counted(key)) return;
    s->previous = ledger->last_counted;
    PUBLISH(ledger->last_counted, id);
}

static u32 intern(const site_key *key, u32 origin) {
    u32 size = (u32)(sizeof *key + key->depth * sizeof(u64));
    return intern_entry(ENTRY_SITE, sizeof(site) - sizeof(log_entry), key, size, prepare, &origin);
}

/* Done where a stack is first seen, which costs later calls nothing. Locks may be held here, so the library is patched
 * as the call returns. */
static void note_caller(word pc) {
    module *m = module_at(pc - 1);
    if (!m || LOAD(m->has_called)) return;
    STORE(m->has_called, true);
    PUBLISH(modules_have_new_caller, true);
    self.loaded = true;
}

static u32 make(const site_key *key, const word *pcs, int depth) {
    INSIDE_TRACER;
    if ((key->kind == SITE_HEAP || key->kind == SITE_THREAD || key->traits & TRAIT_UNLESS_PYTHONS) &&
        is_a_languages(pcs, depth))
        return IGNORED;
    if (key->kind == SITE_CALL && key->runtime && !(key->traits & TRAIT_PYTHON) && depth) note_caller(pcs[0]);
    full_key full = {.key = *key};
    u64 *frames = full.words + sizeof(site_key) / 8;
    for (int i = 0; i < depth; i++) {
        const module *m = module_at(pcs[i] - 1);
        /* Python's frame is kept only where there would be nothing else to show. */
        if (module_ends_stacks(m) &&
            (i || key->place || (m && (m->is_tracer || (key->kind == SITE_CALL && m->flags & MODULE_INTERPRETER)))))
            break;
        frames[full.key.depth++] = site_frame(pcs[i]);
        if (m && !full.key.owner && !(m->flags & MODULE_SYSTEM)) full.key.owner = m->id;
    }
    u32 origin = 0;
    if (key->kind == SITE_CALL && (key->call || key->subject || key->traits)) {
        full_key bare = full;
        bare.key.call = bare.key.subject = bare.key.traits = 0;
        origin = intern(&bare.key, 0);
    }
    return intern(&full.key, origin);
}

static COLD u32 search(const site_key *key, const word *pcs, int depth, u64 hash, bool may_add) {
    size_t home = hash % CACHE_SIZE, free_way = home ^ (hash >> 20) % WAYS;
    for (size_t way = WAYS; way--;) {
        u64 entry = OBSERVE(cache[home ^ way]);
        if (!((entry ^ hash) >> ID_BITS)) return entry & ((1 << ID_BITS) - 1);
        if (!entry) free_way = home ^ way;
    }
    u32 id = may_add ? make(key, pcs, depth) : 0;
    if (id) PUBLISH(cache[free_way], hash >> ID_BITS << ID_BITS | id);
    return id;
}

static u32 look_up(const site_key *key, const word *pcs, int depth, bool may_add) {
    u64 hash =
        mix(LOAD(site_salt) + key->kind + ((u64)key->traits << 8) + ((u64)key->type << 24), (u64)key->function << 32);
    hash = mix(mix(hash, (u64)key->call << 32 | key->subject), (u64)key->place << 32 | key->runtime);
    for (int i = 0; i < depth; i++) hash = mix(hash, pcs[i]);
    u64 entry = OBSERVE(cache[hash % CACHE_SIZE]);
    bool is_first_way = !((entry ^ hash) >> ID_BITS);
    u32 id = LIKELY(is_first_way) ? entry & ((1 << ID_BITS) - 1) : search(key, pcs, depth, hash, may_add);
    return id == IGNORED ? 0 : id;
}

static int unwind(const site_key *key, const caller *from, word *pcs, word *places) {
    if (!from) return 0;
    /* ORT's own statics would be tens of thousands of stacks that nobody reads. Outside a call, one frame says whose
     * they are. */
    u32 flags = key->traits & TRAIT_ONCE ? module_flags_at(from->pc) : 0;
    if (key->call && flags & (MODULE_RUNTIME | MODULE_SYSTEM)) return 0;
    if (key->kind == SITE_HEAP && flags & MODULE_RUNTIME) return pcs[0] = from->pc, places[0] = 0, 1;
    return arch_unwind(from, pcs, places, key->kind == SITE_CALL ? CALL_FRAMES : RESOURCE_FRAMES);
}

u32 site_for(const site_key *key, const caller *from) {
    word pcs[CALL_FRAMES] = {0}, places[CALL_FRAMES];
    return look_up(key, pcs, unwind(key, from, pcs, places), true);
}

u32 site_if_known(const site_key *key, const caller *from) {
    word pcs[CALL_FRAMES] = {0}, places[CALL_FRAMES];
    return look_up(key, pcs, unwind(key, from, pcs, places), false);
}

INLINE u32 first_of_set(u64 tag) { return (u32)(tag >> (64 - STACK_SET_BITS)) * STACK_WAYS; }

static const known_stack *follows_now(u32 index) {
    self.scratch->stacks[self.scratch->latest].next = (u16)index;
    return stack_follows(self.scratch, index);
}

__attribute__((noinline)) const known_stack *site_recall_unexpected(u64 tag, const caller *from) {
    for (u32 first = first_of_set(tag), index = first; index < first + STACK_WAYS; index++) {
        const known_stack *known = &self.scratch->stacks[index];
        if (!known->tag) break;
        if (known->tag == tag && stack_matches(known, from)) return follows_now(index);
    }
    return NULL;
}

u32 site_learn(const site_key *key, const caller *from, u64 tag) {
    word pcs[CALL_FRAMES], places[CALL_FRAMES];
    int depth = unwind(key, from, pcs, places);
    u32 id = look_up(key, pcs, depth, true);
    if (!self.scratch || !tag || !depth || !places[0] || places[depth - 1] > UINT16_MAX) return id;
    known_stack *set = &self.scratch->stacks[first_of_set(tag)], *known = set;
    if (set[STACK_WAYS - 1].tag) known = &set[(self.scratch->turn++ >> 1) % STACK_WAYS];
    else
        while (known->tag) known++;
    known->tag = tag;
    known->site = id;
    if (depth < CALL_FRAMES) known->places[depth - 1] = 0;
    for (int i = 1; i < depth; i++) {
        known->places[i - 1] = (u16)places[i];
        known->pcs[i - 1] = (u32)pcs[i];
    }
    follows_now((u32)(known - self.scratch->stacks));
    return id;
}

void site_misuse(u8 kind, u8 type, u32 made_at, u32 offender, u32 other, u16 traits) {
    u32 creator = made_at ? key_of(key_of(made_at)->call)->function : 0;
    site_key key = {
        .kind = kind, .traits = traits, .function = creator, .type = type, .call = offender, .subject = other};
    u32 id = site_for(&key, NULL);
    if (!id) return;
    /* Atomic, because every thread that makes this mistake counts in the same place. */
    ADD(site_at(id)->ticks, 1);
}

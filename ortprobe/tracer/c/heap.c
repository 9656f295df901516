#include "heap.h"

#include "handles.h"
#include "imports.h"
#include "late.h"
#include "table.h"

#define BLOCK sizeof(block_record)
#define LARGEST_SIZE (((u64)1 << 37) - 1)

extern int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void *, size_t),
                                                     void (*)(const volatile void *)) __attribute__((weak));
extern int __sanitizer_get_ownership(const volatile void *) __attribute__((weak));

static bool sanitized;

typedef word (*heap_function)(word, word, word);

/* A stub's data: the function's name, its family, and what is known of the importing library. */
INLINE u32 name_of(const binding *b) { return (u32)(b->data >> 8); }

INLINE u8 family_of(const binding *b) {
    u8 family = b->data >> IMPORTER_BITS & 3;
    /* In a library with operators of its own, `malloc` and `free` may well be those operators. */
    return family == FAMILY_MALLOC && !(b->data & IMPORTER_SHARES_OPERATORS) ? FAMILY_ANY : family;
}

INLINE bool wanted(const binding *b) {
    return (working_for_runtime() || b->data & IMPORTER_OWNED) && !self.allocating && recording();
}

INLINE void insert(word address, block_record record) {
    shard *s = shard_for(ledger->blocks, address);
    spin_lock(&s->lock);
    block_record *slot = table_prepare(s, BLOCK, address);
    if (LIKELY(slot)) {
        /* A record that is still there belongs to a block whose end was not seen. */
        STORE(s->weight, s->weight + record.size - (slot->key ? slot->size : 0));
        record.key = slot->key;
        *slot = record;
        table_commit(s, slot, address);
    }
    spin_unlock(&s->lock);
}

INLINE bool extract(word address, block_record *record) {
    shard *s = shard_for(ledger->blocks, address);
    spin_lock(&s->lock);
    block_record *slot = table_find(s, BLOCK, address);
    if (slot) {
        *record = *slot;
        STORE(s->weight, s->weight - record->size);
        table_remove(s, BLOCK, slot);
    }
    spin_unlock(&s->lock);
    return slot;
}

INLINE void remember(word address, u64 size, const binding *b, const caller *from) {
    if (!address) return;
    birth born = birth_here(SITE_HEAP, name_of(b), 0, from);
    if (!born.site) return;
    insert(address, (block_record){.size = size < LARGEST_SIZE ? size : LARGEST_SIZE, .family = family_of(b),
                                   .site = born.site, .epoch = LOAD(ledger->epoch), .tick = born.tick});
}

static COLD void report_mismatch(const block_record *record, const binding *b, const caller *from) {
    site_misuse(SITE_MISMATCHED_FREE, 0, 0, birth_here(SITE_FREE, name_of(b), 0, from).site, record->site, 0);
}

INLINE void ended(word address, const block_record *record, const binding *b, const caller *from) {
    if (UNLIKELY(record->family != family_of(b) && record->family && family_of(b))) report_mismatch(record, b, from);
    late_note(record->site, record->epoch, record->tick, record->size);
    if (record->is_handle) handles_block_freed(address, from->pc);
}

INLINE void stop_allocating(UNUSED const bool *mark) { self.allocating = false; }

/* The allocator may call another of these functions, or throw. */
INLINE word allocate(const binding *b, word first, word second, word third) {
    ON_LEAVING(stop_allocating) UNUSED const bool mark = self.allocating = true;
    return ((heap_function)b->original)(first, second, third);
}

/* The recording half is a function of its own so that the other half stays a bare jump. */
#define ALLOCATOR(name, address, size)                                                                 \
    static __attribute__((noinline)) word record_##name(word first, word second, word third, const binding *b, \
                                                        const caller *from) {                          \
        word result = allocate(b, first, second, third);                                               \
        remember(address, size, b, from);                                                              \
        return result;                                                                                 \
    }                                                                                                  \
    static word on_##name(word first, word second, word third, const binding *b) {                     \
        if (!wanted(b)) return ((heap_function)b->original)(first, second, third);                     \
        word result = record_##name(first, second, third, b, CALLER());                                \
        __asm__ volatile("" ::: "memory"); /* no tail call: the frame record must stay */              \
        return result;                                                                                 \
    }

ALLOCATOR(malloc, result, first)
ALLOCATOR(calloc, result, first * second)
ALLOCATOR(memalign, result, second)
ALLOCATOR(posix_memalign, (int)result ? 0 : *(word *)first, third)

static word on_realloc(word address, word size, word third, const binding *b) {
    if (!recording() || self.allocating) return ((heap_function)b->original)(address, size, third);
    /* The record goes first: once the block is free, another thread can be given its address. */
    block_record old;
    bool known = address && extract(address, &old);
    word result = allocate(b, address, size, third);
    if (known && !result && size) insert(address, old);
    else if (known) ended(address, &old, b, CALLER());
    if (wanted(b)) remember(result, size, b, CALLER());
    __asm__ volatile("" ::: "memory");
    return result;
}

static word on_free(word address, word second, word third, const binding *b) {
    if (!address || address == self.freeing || !recording()) return ((heap_function)b->original)(address, second, third);
    block_record record;
    if (extract(address, &record)) ended(address, &record, b, CALLER());
    self.freeing = address;
    word result = ((heap_function)b->original)(address, second, third);
    self.freeing = 0;
    return result;
}

static bool peek(word address, block_record *record) {
    shard *s = shard_for(ledger->blocks, address);
    spin_lock(&s->lock);
    block_record *slot = table_find(s, BLOCK, address);
    if (slot) *record = *slot;
    spin_unlock(&s->lock);
    return slot;
}

bool heap_mark(word address, u64 largest, u64 *size) {
    *size = 0;
    if (UNLIKELY(sanitized)) return __sanitizer_get_ownership((void *)address);
    shard *s = shard_for(ledger->blocks, address);
    spin_lock(&s->lock);
    block_record *slot = table_find(s, BLOCK, address);
    bool fits = slot && slot->size <= largest;
    if (fits) {
        slot->is_handle = true;
        *size = slot->size;
    }
    spin_unlock(&s->lock);
    return fits;
}

bool heap_has_stranger(word address) {
    block_record record;
    return peek(address, &record) && !record.is_handle;
}

bool heap_made_in(call *c, word address) {
    block_record record;
    return peek(address, &record) && key_of(record.site)->call == c->site && record.tick == c->tick;
}

bool heap_contains(word address) {
    if (sanitized) return __sanitizer_get_ownership((void *)address);
    block_record record;
    bool found = peek(address, &record);
    for (shard *s = ledger->blocks; s < ledger->blocks + SHARDS && !found; s++) {
        spin_lock(&s->lock);
        FOR_EACH_RECORD(block_record, r, s) found |= address - ~r->key < r->size;
        spin_unlock(&s->lock);
    }
    return found;
}

word heap_block_around(word address) {
    block_record record;
    for (word start = address & ~(word)7; start && address - start < 16384; start -= 8) {
        if (sanitized ? __sanitizer_get_ownership((void *)start) : peek(start, &record))
            return sanitized || address - start < record.size ? start : 0;
    }
    return 0;
}

u64 heap_footprint(void) {
    u64 total = 0;
    for (shard *s = ledger->blocks; s < ledger->blocks + SHARDS; s++) total += LOAD(s->weight) + 32 * (u64)LOAD(s->count);
    return total;
}

static void sanitizer_allocated(UNUSED const volatile void *address, UNUSED size_t size) {}

static void sanitizer_freed(const volatile void *address) {
    if (recording()) handles_block_freed((word)address, 0);
}

static void add(const char *symbol, const char *name, route how, word family, u32 flags) {
    imports_add(symbol, how, (word)log_text(name) << 8 | family << IMPORTER_BITS, flags | HOOK_TELLS_IMPORTER);
}

void heap_start(void) {
    if (__sanitizer_install_malloc_and_free_hooks && __sanitizer_get_ownership) {
        sanitized = true;
        store_mark(STATUS_SANITIZER);
        __sanitizer_install_malloc_and_free_hooks(sanitizer_allocated, sanitizer_freed);
        return;
    }
#define C_FUNCTION(name, handler, flags) add(name, name, DIRECT(handler), FAMILY_MALLOC, flags)
    C_FUNCTION("malloc", on_malloc, HOOK_NOT_IN_PYTHON);
    C_FUNCTION("valloc", on_malloc, HOOK_NOT_IN_PYTHON);
    C_FUNCTION("pvalloc", on_malloc, HOOK_NOT_IN_PYTHON);
    C_FUNCTION("calloc", on_calloc, HOOK_NOT_IN_PYTHON);
    C_FUNCTION("memalign", on_memalign, HOOK_NOT_IN_PYTHON);
    C_FUNCTION("aligned_alloc", on_memalign, HOOK_NOT_IN_PYTHON);
    C_FUNCTION("posix_memalign", on_posix_memalign, HOOK_NOT_IN_PYTHON);
    C_FUNCTION("realloc", on_realloc, HOOK_BY_DLSYM);
    C_FUNCTION("free", on_free, HOOK_BY_DLSYM);
    C_FUNCTION("free_sized", on_free, 0);
    C_FUNCTION("free_aligned_sized", on_free, 0);
#define OPERATORS(suffix)                                                                         \
    add("_Znwm" suffix, "new", DIRECT(on_malloc), FAMILY_NEW, HOOK_NOT_IN_PYTHON);                \
    add("_Znam" suffix, "new[]", DIRECT(on_malloc), FAMILY_NEW_ARRAY, HOOK_NOT_IN_PYTHON);        \
    add("_ZdlPv" suffix, "delete", DIRECT(on_free), FAMILY_NEW, 0);                               \
    add("_ZdlPvm" suffix, "delete", DIRECT(on_free), FAMILY_NEW, 0);                              \
    add("_ZdaPv" suffix, "delete[]", DIRECT(on_free), FAMILY_NEW_ARRAY, 0);                       \
    add("_ZdaPvm" suffix, "delete[]", DIRECT(on_free), FAMILY_NEW_ARRAY, 0)
    OPERATORS("");
    OPERATORS("RKSt9nothrow_t");
    OPERATORS("St11align_val_t");
    OPERATORS("St11align_val_tRKSt9nothrow_t");
}

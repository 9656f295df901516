#include "hooks/malloc.h"

#include <stdlib.h>
#include <string.h>

#include "hooks/application.h"
#include "hooks/shortcuts.h"
#include "ledger/heap_table.h"
#include "ledger/moments.h"
#include "ledger/series.h"
#include "ledger/tally.h"
#include "linker/got_patch.h"
#include "ort/arena.h"
#include "ort/handles.h"
#include "ort/runs.h"

extern int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void *, size_t),
                                                     void (*)(const volatile void *)) __attribute__((weak));
extern int __sanitizer_get_ownership(const volatile void *) __attribute__((weak));

typedef word (*heap_function)(word, word, word);

/* A stub's data, from the top: the function's name, IMPORTER_PYTHON, ALIGNED, its family, and IMPORTER_OWNED. */
enum { ALIGNED = 8 };
INLINE u32 name_of(const binding *b) { return (u32)(b->data >> 8); }
INLINE u8 family_of(const binding *b) { return b->data >> 1 & 3; }

/* In a library with operators of its own, `malloc` and `free` may well be those operators, and match anything. So
 * they have a family only where the import hook sets this bit. */
_Static_assert(IMPORTER_SHARES_OPERATORS == FAMILY_MALLOC << 1, "the bit is the family");

INLINE bool wanted(const binding *b) {
    return !self.allocating && (working_for_runtime() || b->data & IMPORTER_OWNED) && !(b->data & IMPORTER_PYTHON) &&
           recording();
}

/* For a block that is not wanted. An operator goes on to call malloc, and a block must not get two chances. */
INLINE bool is_sampled(u64 size, const binding *b) {
    return family_of(b) <= FAMILY_MALLOC && application_wants(size) && !self.allocating && recording();
}

INLINE u64 pack(u32 site, u64 size, const binding *b) {
    return (u64)site << BLOCK_SITE_SHIFT | (u64)family_of(b) << BLOCK_FAMILY_SHIFT | size;
}

static __attribute__((noinline)) void remember_any(word address, u64 size, const binding *b, const caller *from) {
    if (self.run && !self.arena) runs_note_block(address, size);
    if (!address) return;
    /* An arena takes its regions from ORT's aligned allocator, and its tables from plain `new`. */
    u16 traits = !self.arena ? 0 : b->data & ALIGNED ? TRAIT_ARENA | TRAIT_REGION : TRAIT_ARENA;
    creation created = creation_here(SITE_HEAP, name_of(b), traits, from);
    if (!created.site) return;
    u32 epoch = LOAD(ledger->epoch);
    /* A session's weights are told from its graph by their size, as they are counted. */
    bool is_weight = size >= SMALLEST_TENSOR && self.tally && self.tally->is_load;
    bool lasting = size >= LARGE_BLOCK || is_weight || traits & TRAIT_REGION || series_is_eager(created.site, epoch);
    blocks_insert(address, pack(created.site, size < BLOCK_LARGEST ? size : BLOCK_LARGEST, b), epoch, created.tick,
                  lasting);
    if (traits & TRAIT_REGION) arena_add_region(address, size, created);
}

/* `created` is from creation_from_cache(). */
INLINE void remember_known(word address, u64 size, const binding *b, const caller *from, creation created) {
    u32 epoch = LOAD(ledger->epoch);
    if (UNLIKELY(!created.site || !address || size >= SMALLEST_TENSOR || series_is_eager(created.site, epoch) ||
                 !blocks_try_insert(address, pack(created.site, size, b), epoch, created.tick)))
        remember_any(address, size, b, from);
}

INLINE void remember(word address, u64 size, const binding *b, const caller *from) {
    remember_known(address, size, b, from, creation_from_cache(SITE_HEAP, name_of(b), from));
}

static COLD void report_mismatch(u32 allocated_at, const binding *b, const caller *from) {
    site_misuse(SITE_MISMATCHED_FREE, 0, 0, creation_here(SITE_FREE, name_of(b), 0, from).site, allocated_at, 0);
}

INLINE void ended(word address, block_record record, const binding *b, const caller *from) {
    u8 family = block_family(record.packed);
    u32 wrong = UNLIKELY(family != family_of(b)) && family && family_of(b) ? block_site(record.packed) : 0;
    if (UNLIKELY(key_of(block_site(record.packed))->traits & TRAIT_REGION))
        arena_remove_region(address, block_size(record.packed));
    if (record.packed & BLOCK_IS_HANDLE && !(self.call && self.call->released == address)) {
        u32 handle_site = handles_abandon(address, from->pc, wrong);
        if (handle_site) wrong = handle_site;
        handles_block_freed(address, from->pc);
    }
    if (UNLIKELY(wrong)) report_mismatch(wrong, b, from);
}

/* An array of objects with destructors starts a word into its block, after their number. The allocator would abort
 * on that address, so the caller holds the call back. */
static COLD bool deletes_array(word address, const binding *b, const caller *from) {
    block_record record;
    if (family_of(b) != FAMILY_NEW || !blocks_peek(address - sizeof(word), &record) ||
        block_family(record.packed) != FAMILY_NEW_ARRAY || block_size(record.packed) <= sizeof(word))
        return false;
    blocks_extract(address - sizeof(word));
    report_mismatch(block_site(record.packed), b, from);
    return true;
}

INLINE void stop_allocating(UNUSED const bool *mark) { self.allocating = false; }

/* The allocator may call another of these functions, or throw. */
INLINE word allocate(const binding *b, word first, word second, word third) {
    ON_LEAVING(stop_allocating) UNUSED const bool mark = self.allocating = true;
    if (LIKELY(b->original == OBSERVE(shortcuts.plain_new) && first)) {
        word block = ((word (*)(word))LOAD(shortcuts.malloc))(first);
        if (LIKELY(block)) return block;
    }
    if (LIKELY(!self.run) || family_of(b) < FAMILY_NEW || self.arena)
        return ((heap_function)b->original)(first, second, third);
    u64 earlier = runs_note_request(first);
    word block = ((heap_function)b->original)(first, second, third);
    runs_note_return(earlier);
    return block;
}

/* A thread that is killed, or still waits at exit, may have had a block in a register alone. Its newest is kept here,
 * where a scan finds it, and the stub keeps the registers that hold older ones. */
static __thread volatile word newest_block __attribute__((tls_model("initial-exec")));

static __attribute__((destructor)) void forget_newest_block(void) { newest_block = 0; }

/* Other libraries reach a client's imports too: through a function pointer, or the PLT of a program that is not
 * position-independent. */
INLINE bool wanted_from_client(const frame *f) {
    return !self.allocating && recording() && module_flags_at(f->from.pc) & MODULE_CLIENT;
}

static void remember_for_client(word address, u64 size, const binding *b, const caller *from) {
    if (working_for_runtime()) return remember(address, size, b, from);
    /* With no family: how a program pairs `new` and `delete` among its own blocks is no concern of ORT's. */
    creation created = address ? creation_here(SITE_HEAP, name_of(b), TRAIT_CLIENT, from) : (creation){0};
    if (created.site) blocks_insert_sampled(address, size, created);
    newest_block = address;
}

#define CLIENT_ALLOCATOR(name, address, size)                                                                          \
    static word client_##name(frame *f, const binding *b) {                                                            \
        if (!wanted_from_client(f)) return pass_through(f, b);                                                         \
        word first = f->registers[0], second = f->registers[1], third = f->registers[2];                               \
        word result = allocate(b, first, second, third);                                                               \
        remember_for_client(address, size, b, &f->from);                                                               \
        return result;                                                                                                 \
    }

/* The recording half is a function of its own so that the other half is a bare jump. Being entered by a jump
 * too, it has the program as its caller; unoptimised, stacks would start in the tracer and be empty. */
#define ALLOCATOR(name, address, size)                                                                                 \
    CLIENT_ALLOCATOR(name, address, size)                                                                              \
    static __attribute__((noinline)) word record_##name(word first, word second, word third, const binding *b) {       \
        if (LIKELY(self.call)) call_creation(self.call); /* so that its first block is a usual case too */             \
        creation created = creation_from_cache(SITE_HEAP, name_of(b), CALLER());                                       \
        word result = allocate(b, first, second, third);                                                               \
        remember_known(address, size, b, CALLER(), created);                                                           \
        return result;                                                                                                 \
    }                                                                                                                  \
    static COLD word sample_##name(word first, word second, word third, const binding *b) {                            \
        word result = allocate(b, first, second, third);                                                               \
        application_add(SITE_APPLICATION, address, size, CALLER());                                                    \
        return result;                                                                                                 \
    }                                                                                                                  \
    static word on_##name(word first, word second, word third, const binding *b) {                                     \
        if (LIKELY(wanted(b))) return record_##name(first, second, third, b);                                          \
        if (is_sampled(size, b)) return sample_##name(first, second, third, b);                                        \
        return ((heap_function)b->original)(first, second, third);                                                     \
    }

ALLOCATOR(malloc, result, first)
ALLOCATOR(calloc, result, first *second)
ALLOCATOR(memalign, result, second)
ALLOCATOR(posix_memalign, (int)result ? 0 : *(word *)first, third)

CLIENT_ALLOCATOR(strdup, result, result ? strlen((const char *)result) + 1 : 0)

INLINE word reallocate(word address, word size, const binding *b, const caller *from) {
    /* The record goes first: once the block is free, another thread can be given its address. */
    block_record old = address ? blocks_extract(address) : (block_record){0};
    application_forget(address);
    word result = allocate(b, address, size, 0);
    if (old.packed && !result && size) blocks_insert(address, old.packed, old.epoch, old.tick, true);
    else if (old.packed) ended(address, old, b, from);
    return result;
}

static word on_realloc(word address, word size, word third, const binding *b) {
    if (!recording() || self.allocating) return ((heap_function)b->original)(address, size, third);
    word result = reallocate(address, size, b, CALLER());
    if (wanted(b)) remember(result, size, b, CALLER());
    else if (is_sampled(size, b)) application_add(SITE_APPLICATION, result, size, CALLER());
    __asm__ volatile("" ::: "memory");
    return result;
}

static word client_realloc(frame *f, const binding *b) {
    if (!wanted_from_client(f)) return pass_through(f, b);
    word result = reallocate(f->registers[0], f->registers[1], b, &f->from);
    remember_for_client(result, f->registers[1], b, &f->from);
    return result;
}

static __attribute__((noinline)) word free_through_hooks(word address, word second, word third, const binding *b) {
    self.freeing = address;
    word result = ((heap_function)b->original)(address, second, third);
    self.freeing = 0;
    return result;
}

INLINE word forward_free(word address, word second, word third, const binding *b) {
    word original = b->original;
    if (LIKELY(original == OBSERVE(shortcuts.sized_delete) || original == OBSERVE(shortcuts.plain_delete) ||
               original == OBSERVE(shortcuts.aligned_delete) || original == LOAD(shortcuts.free)))
        return ((word (*)(word))LOAD(shortcuts.free))(address);
    return free_through_hooks(address, second, third, b);
}

static __attribute__((noinline)) word record_free(word address, word second, word third, const binding *b) {
    block_record record = blocks_extract(address);
    application_forget(address);
    if (record.packed) {
        moments_before_free(address, record.packed);
        ended(address, record, b, CALLER());
    } else if (UNLIKELY(address % 16) && deletes_array(address, b, CALLER())) return 0;
    return forward_free(address, second, third, b);
}

/* True if this free needs no further bookkeeping. */
INLINE bool ends_plainly(word address, const block_record *record, const binding *b) {
    return LIKELY(block_family(record->packed) == family_of(b)) &&
           (LIKELY(!(record->packed & BLOCK_IS_HANDLE)) || (self.call && self.call->released == address));
}

/* The usual case calls nothing before it leaves by a jump, and so has no registers to save. */
INLINE word forget_and_free(word address, word second, word third, const binding *b) {
    shard *s = shard_for(ledger->blocks, address);
    block_record *slot = young_slot(address);
    if (UNLIKELY(LOAD(slot->key) != ~address || !spin_try(&s->lock))) return record_free(address, second, third, b);
    bool plain = LIKELY(slot->key == ~address) && ends_plainly(address, slot, b);
    if (LIKELY(plain)) PUBLISH(slot->key, 0);
    spin_unlock(&s->lock);
    return LIKELY(plain) ? forward_free(address, second, third, b) : record_free(address, second, third, b);
}

static word on_free(word address, word second, word third, const binding *b) {
    if (UNLIKELY(address == self.freeing || !address || !recording()))
        return ((heap_function)b->original)(address, second, third);
    return forget_and_free(address, second, third, b);
}

static void sanitizer_allocated(UNUSED const volatile void *address, UNUSED size_t size) {}

static void sanitizer_freed(const volatile void *address) {
    if (recording()) handles_block_freed((word)address, 0);
}

static void add(const char *symbol, const char *name, route how, frame_handler for_clients, word family, u32 flags) {
    word aligned = strstr(symbol, "align") ? ALIGNED : 0;
    imports_add(symbol, how, (word)intern_text(name) << 8 | aligned | family << 1, flags | HOOK_TELLS_OWNER);
    imports_add_for_clients(symbol, for_clients);
}

void heap_start(void) {
    if (getenv("MALLOC_MMAP_THRESHOLD_")) storage_mark(STATUS_MMAP_THRESHOLD);
    if (__sanitizer_install_malloc_and_free_hooks && __sanitizer_get_ownership) {
        heap_sanitizer_owns = __sanitizer_get_ownership;
        storage_mark(STATUS_SANITIZER);
        __sanitizer_install_malloc_and_free_hooks(sanitizer_allocated, sanitizer_freed);
        return;
    }

#define C_FUNCTION(name, handler, for_clients, flags)                                                                  \
    add(name, name, DIRECT(handler), for_clients, FAMILY_ANY, flags | HOOK_TELLS_OPERATORS | HOOK_TELLS_PYTHON)
    u32 in_python = watching ? 0 : HOOK_NOT_IN_PYTHON;
    C_FUNCTION("malloc", on_malloc, client_malloc, in_python);
    C_FUNCTION("valloc", on_malloc, client_malloc, in_python);
    C_FUNCTION("pvalloc", on_malloc, client_malloc, in_python);
    C_FUNCTION("calloc", on_calloc, client_calloc, in_python);
    C_FUNCTION("memalign", on_memalign, client_memalign, in_python);
    C_FUNCTION("aligned_alloc", on_memalign, client_memalign, in_python);
    C_FUNCTION("posix_memalign", on_posix_memalign, client_posix_memalign, in_python);
    C_FUNCTION("realloc", on_realloc, client_realloc, HOOK_BY_DLSYM);
    C_FUNCTION("free", on_free, NULL, HOOK_BY_DLSYM);
    C_FUNCTION("free_sized", on_free, NULL, 0);
    C_FUNCTION("free_aligned_sized", on_free, NULL, 0);
    /* During a call the C library's own malloc is recorded, whoever asks. Outside one it is not. */
    C_FUNCTION("strdup", NULL, client_strdup, 0);
    C_FUNCTION("strndup", NULL, client_strdup, 0);
#define OPERATORS(suffix)                                                                                              \
    add("_Znwm" suffix, "new", DIRECT(on_malloc), client_malloc, FAMILY_NEW, HOOK_NOT_IN_PYTHON);                      \
    add("_Znam" suffix, "new[]", DIRECT(on_malloc), client_malloc, FAMILY_NEW_ARRAY, HOOK_NOT_IN_PYTHON);              \
    add("_ZdlPv" suffix, "delete", DIRECT(on_free), NULL, FAMILY_NEW, 0);                                              \
    add("_ZdlPvm" suffix, "delete", DIRECT(on_free), NULL, FAMILY_NEW, 0);                                             \
    add("_ZdaPv" suffix, "delete[]", DIRECT(on_free), NULL, FAMILY_NEW_ARRAY, 0);                                      \
    add("_ZdaPvm" suffix, "delete[]", DIRECT(on_free), NULL, FAMILY_NEW_ARRAY, 0)
    OPERATORS("");
    OPERATORS("RKSt9nothrow_t");
    OPERATORS("St11align_val_t");
    OPERATORS("St11align_val_tRKSt9nothrow_t");
}

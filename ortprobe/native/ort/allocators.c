#include "ort/allocators.h"

#include "ledger/heap_table.h"
#include "linker/elf_image.h"
#include "linker/stubs.h"
#include "ort/allocator_struct.h"
#include "ort/handles.h"
#include "ort/rules.h"

typedef word (*allocator_function)(word allocator, word size_or_block, word stream);

/* A stub's data is the name of its function, above the module of its runtime. */
enum { NAME_SHIFT = 32 };

static __attribute__((noinline)) word alloc_for_program(word allocator, word size, word stream, const binding *b,
                                                        const caller *from) {
    ON_LEAVING(call_leave) call c = {.from = from, .function = (u32)(b->data >> NAME_SHIFT), .runtime = (u32)b->data};
    call_enter(&c, false);
    word block = ((allocator_function)b->original)(allocator, size, stream);
    if (!block || !LOAD(gate.open)) return block;
    handles_create(call_creation(&c), TYPE_ALLOCATOR_BLOCK, block, size, false);
    for (call *outer = c.outer; outer; outer = outer->outer) outer->made_inside = true;
    return block;
}

/* What ORT allocates for itself, such as a tensor's data, is not a handle. What it passes on, its rules say. */
INLINE bool called_by_runtime(const caller *from) {
    const module *m = module_at(from->pc);
    return m && (m->is_tracer || LOAD(m->flags) & MODULE_RUNTIME);
}

static word on_alloc(word allocator, word size, word stream, const binding *b) {
    if (!recording() || called_by_runtime(CALLER())) return ((allocator_function)b->original)(allocator, size, stream);
    word block = alloc_for_program(allocator, size, stream, b, CALLER());
    __asm__ volatile("" ::: "memory"); /* no tail call: the frame record must stay */
    return block;
}

static __attribute__((noinline)) void free_for_program(word allocator, word block, const binding *b,
                                                       const caller *from) {
    ON_LEAVING(call_leave)
    call c = {.from = from, .function = (u32)(b->data >> NAME_SHIFT), .releases = true, .runtime = (u32)b->data};
    call_enter(&c, false);
    if (handles_release(&c, TYPE_ALLOCATOR_BLOCK, block, c.runtime))
        ((allocator_function)b->original)(allocator, block, 0);
}

static word on_free(word allocator, word block, UNUSED word unused, const binding *b) {
    if (!block || !recording()) return ((allocator_function)b->original)(allocator, block, 0);
    if (called_by_runtime(CALLER())) {
        if (LOAD(shard_for(ledger->handles, block)->weight)) handles_release(NULL, TYPE_ALLOCATOR_BLOCK, block, false);
        return ((allocator_function)b->original)(allocator, block, 0);
    }
    free_for_program(allocator, block, b, CALLER());
    __asm__ volatile("" ::: "memory");
    return 0;
}

static void replace(word *member, const char *name, route how, u32 runtime) {
    word function = LOAD(*member);
    if (!function || is_stub(function)) return;
    binding *b = stub_shared(how, function, (word)intern_text(name) << NAME_SHIFT | runtime);
    if (!b || !image_write(member, stub_address(b))) storage_mark(STATUS_UNHOOKED);
}

allocator_kind allocators_hook(word allocator) {
    ort_allocator *a = (ort_allocator *)allocator;
    word function = LOAD(a->free);
    if (!function) return ALLOCATOR_LENDING;
    const module *home = module_at(unstubbed(function));
    if (UNLIKELY(!is_stub(function))) {
        INSIDE_TRACER;
        u32 runtime = home && home->flags & MODULE_RUNTIME ? home->id : 0;
        /* Another's allocator may have uses that are no concern of ORT's, so only its Free is followed. */
        if (runtime) replace(&a->alloc, "OrtAllocator::Alloc", DIRECT(on_alloc), runtime);
        if (runtime && a->version >= RESERVE_VERSION)
            replace(&a->reserve, "OrtAllocator::Reserve", DIRECT(on_alloc), runtime);
        if (runtime && a->version >= ALLOC_ON_STREAM_VERSION)
            replace(&a->alloc_on_stream, "OrtAllocator::AllocOnStream", DIRECT(on_alloc), runtime);
        replace(&a->free, "OrtAllocator::Free", DIRECT(on_free), runtime);
    }
    return home && !(home->flags & (MODULE_OWNED | MODULE_FFI)) ? ALLOCATOR_PROGRAMS : ALLOCATOR_FOLLOWED;
}

bool allocators_will_see_end(allocator_kind kind, word block) {
    u64 size;
    return kind == ALLOCATOR_FOLLOWED || (kind == ALLOCATOR_PROGRAMS && heap_mark(block, UINT64_MAX, &size));
}

#include "ort/arena.h"

#include "ledger/heap_table.h"
#include "ledger/os_table.h"
#include "linker/elf_image.h"
#include "linker/stubs.h"
#include "ort/run_log.h"
#include "ort/runs.h"

/* The two destructors come first. Versions differ in how many other methods stand between Alloc and Free. */
enum { ALLOC_SLOT = 2, LAST_FREE_SLOT = 8 };

typedef word (*arena_method)(word arena, word size_or_buffer);

static void leave_arena(const word *outer) { self.arena = *outer; }

static word call_arena(word arena, word argument, const binding *b) {
    ON_LEAVING(leave_arena) const word outer = self.arena;
    self.arena = arena;
    return ((arena_method)b->original)(arena, argument);
}

static word on_alloc(word arena, word size, UNUSED word unused, const binding *b) {
    u64 earlier = self.run ? runs_note_request(size) : 0;
    word buffer = call_arena(arena, size, b);
    if (self.run) runs_note_return(earlier), runs_note_block(buffer, size);
    if (UNLIKELY(run_log_wanted)) return run_log_alloc(arena, buffer, size), buffer;
    creation created = buffer && recording() ? creation_here(SITE_ARENA, (u32)b->data, 0, CALLER()) : (creation){0};
    if (!created.site) return buffer;
    shard *s = shard_for(ledger->buffers, buffer);
    spin_lock(&s->lock);
    blocks_insert_old(s, buffer,
                      (block_record){0, (u64)created.site << BLOCK_SITE_SHIFT | (size & BLOCK_LARGEST),
                                     LOAD(ledger->epoch), created.tick});
    spin_unlock(&s->lock);
    return buffer;
}

static word on_free(word arena, word buffer, UNUSED word unused, const binding *b) {
    if (UNLIKELY(run_log_wanted)) run_log_free(buffer);
    else if (buffer && recording()) {
        shard *s = shard_for(ledger->buffers, buffer);
        spin_lock(&s->lock);
        blocks_extract_old(s, buffer);
        spin_unlock(&s->lock);
    }
    return call_arena(arena, buffer, b);
}

void arena_add_region(word address, u64 size, creation created) {
    /* Atomic, because arenas grow independently. */
    static u32 serial;
    system_add(SITE_ARENA, address, &(system_record){.size = size, .extra = self.arena, .serial = ADD(serial, 1)}, created);
}

/* A removal moves later records back, so the same slot is read again; and it may shrink the shard. */
static void drop_buffers(shard *s, word address, u64 size) {
    spin_lock(&s->lock);
    for (u32 i = 0, capacity = s->capacity; s->count && i < s->capacity;) {
        u64 key = *table_slot(s, BLOCK, i);
        if (!key || ~key - address >= size) i++;
        else blocks_extract_old(s, ~key);
        if (capacity != s->capacity) i = 0, capacity = s->capacity;
    }
    spin_unlock(&s->lock);
}

void arena_remove_region(word address, u64 size) {
    system_remove(SITE_ARENA, address);
    /* A run gives back only empty regions. An arena that is destroyed takes the buffers still in it along. */
    if (self.call && self.call->shares) return;
    for (shard *s = ledger->buffers; s < ledger->buffers + SHARDS; s++) drop_buffers(s, address, size);
}

static bool replace(word *slot, route how, u32 name) {
    binding *b = is_stub(*slot) ? NULL : stub_new(how, *slot, name, (word)slot);
    return is_stub(*slot) || (b && image_write(slot, stub_address(b)));
}

void arena_hook(const module *runtime) {
    word *arena = image_vtable(runtime, "N11onnxruntime8BFCArenaE");
    word *plain = arena ? image_vtable(runtime, "N11onnxruntime12CPUAllocatorE") : NULL;
    /* Both classes inherit the methods in between, and each has a Free of its own. */
    int free = ALLOC_SLOT + 1;
    while (plain && free <= LAST_FREE_SLOT && arena[free] == plain[free]) free++;
    if (!plain || free > LAST_FREE_SLOT || heap_sanitizer_owns || !replace(&arena[free], DIRECT(on_free), 0) ||
        !replace(&arena[ALLOC_SLOT], DIRECT(on_alloc), intern_text("BFCArena::Alloc")))
        storage_mark(STATUS_NO_ARENA);
}

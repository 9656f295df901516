#include "ort/arena.h"

#include "ledger/heap_table.h"
#include "ledger/os_table.h"
#include "linker/classes.h"
#include "linker/direct_calls.h"
#include "linker/elf_image.h"
#include "linker/stubs.h"
#include "ort/run_log.h"
#include "ort/runs.h"

/* The two destructors come first. Versions differ in how many other methods stand between Alloc and Free.
 * From 1.23 those are IsStreamAware and AllocOnStream. */
enum { ALLOC_SLOT = 2, STREAM_SLOT = 4, LAST_FREE_SLOT = 8 };

/* A method takes the arena, then a size or a buffer, then perhaps a stream and how to wait for it. */
enum { MOST_ARGUMENTS = 6 };
typedef word (*arena_method)(word, word, word, word, word, word);

static void leave_arena(const word *outer) { self.arena = *outer; }

INLINE word call_arena(const word *arguments, const binding *b) {
    ON_LEAVING(leave_arena) const word outer = self.arena;
    self.arena = arguments[0];
    return ((arena_method)b->original)(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4],
                                       arguments[5]);
}

/* The arenas whose regions are on a device, by open addressing. An arena takes a region before it hands out a buffer,
 * so that also corrects the entry of a dead arena at the same address. Atomic, because arenas grow independently. */
static word device_arenas[1 << 12];
static bool has_device_arena;
enum { MOST_PROBES = 8 };

static word *find_device_arena(word arena, word wanted) {
    word *first = &device_arenas[mix(0, arena) % (LENGTH(device_arenas) - MOST_PROBES)];
    for (word *at = first; at < first + MOST_PROBES; at++)
        if (LOAD(*at) == wanted) return at;
    return NULL;
}

/* Entries are inverted, so that no scan takes them for references. */
static bool is_on_device(word arena) { return find_device_arena(arena, ~arena); }

static void note_place(word arena, bool on_device) {
    word *entry = find_device_arena(arena, ~arena);
    if (!entry && on_device) entry = find_device_arena(arena, 0);
    if (entry) STORE(*entry, on_device ? ~arena : 0);
    if (on_device) STORE(has_device_arena, true);
}

INLINE word allocate(const word *arguments, const binding *b, const caller *from) {
    word arena = arguments[0], size = arguments[1];
    u64 earlier = self.run ? runs_note_request(size) : 0;
    word buffer = call_arena(arguments, b);
    if (self.run) runs_note_return(earlier), runs_note_block(buffer, size);
    if (UNLIKELY(run_log_wanted)) return run_log_alloc(arena, buffer, size), buffer;
    if (!buffer || !recording()) return buffer;
    u16 traits = UNLIKELY(LOAD(has_device_arena)) && is_on_device(arena) ? TRAIT_DEVICE : 0;
    creation created = creation_here(SITE_ARENA, (u32)b->data, traits, from);
    if (!created.site) return buffer;
    shard *s = shard_for(ledger->buffers, buffer);
    spin_lock(&s->lock);
    blocks_insert_old(s, buffer,
                      (block_record){0, (u64)created.site << BLOCK_SITE_SHIFT | (size & BLOCK_LARGEST),
                                     LOAD(ledger->epoch), created.tick});
    spin_unlock(&s->lock);
    return buffer;
}

static word on_alloc(word arena, word size, word stream, const binding *b) {
    return allocate((word[MOST_ARGUMENTS]){arena, size, stream}, b, CALLER());
}

static word on_raw_alloc(frame *f, const binding *b) { return allocate(f->registers, b, &f->from); }

static word on_free(word arena, word buffer, UNUSED word unused, const binding *b) {
    if (UNLIKELY(run_log_wanted)) run_log_free(buffer);
    else if (buffer && recording()) {
        shard *s = shard_for(ledger->buffers, buffer);
        spin_lock(&s->lock);
        blocks_extract_old(s, buffer);
        spin_unlock(&s->lock);
    }
    return call_arena((word[MOST_ARGUMENTS]){arena, buffer}, b);
}

void arena_add_region(word address, u64 size, creation created) {
    /* Atomic, because arenas grow independently. */
    static u32 serial;
    note_place(self.arena, key_of(created.site)->traits & TRAIT_DEVICE);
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

static void give_up(const word *arena) {
    if (arena) ledger->unhooked_arena = intern_text((const char *)((const word *)arena[-1])[1]);
    storage_mark(STATUS_NO_ARENA);
}

/* What the slots of an allocator are in this build. `free` is 0 if they were not found. */
typedef struct {
    span data;
    const word *arena, *plain;
    int free;
} arena_layout;

static arena_layout find_layout(const module *runtime) {
    arena_layout found = {.data = class_data(runtime)};
    found.arena = class_vtable(found.data, "N11onnxruntime8BFCArenaE");
    found.plain = found.arena ? class_vtable(found.data, "N11onnxruntime12CPUAllocatorE") : NULL;
    /* Both classes inherit the methods in between, and each has a Free of its own. */
    for (int slot = ALLOC_SLOT + 1; found.plain && !found.free && slot <= LAST_FREE_SLOT; slot++)
        if (found.arena[slot] != found.plain[slot]) found.free = slot;
    return found;
}

/* The slots of the first class from `at` on that is or derives from `base`, or NULL. */
static word *next_class(span data, word *at, word base) {
    for (; at + 2 + LAST_FREE_SLOT < data.end; at++)
        if (may_be_vtable(data, at) && image_access(at[2]) & PF_X && begins_with(data, at[1], base, 0)) return at + 2;
    return NULL;
}

static bool hook_class(word *slots, arena_layout layout) {
    u32 name = intern_text("BFCArena::Alloc");
    /* The inherited AllocOnStream calls Alloc. */
    bool has_streams = layout.free == STREAM_SLOT + 1 && slots[STREAM_SLOT] != layout.plain[STREAM_SLOT];
    return replace(&slots[layout.free], DIRECT(on_free), 0) && replace(&slots[ALLOC_SLOT], DIRECT(on_alloc), name) &&
           (!has_streams || replace(&slots[STREAM_SLOT], DIRECT(on_alloc), name));
}

void arena_hook(const module *runtime) {
    arena_layout layout = find_layout(runtime);
    if (!layout.free || heap_sanitizer_owns) return give_up(NULL);
    /* Where there is an IArena, the wrapper of a plug-in's arena derives from it too. */
    const word *type = (const word *)layout.arena[-1];
    word base = is_named((const word *)type[2], "N11onnxruntime6IArenaE") ? type[2] : (word)type;
    for (word *slots = layout.data.start; (slots = next_class(layout.data, slots, base));)
        if (!hook_class(slots, layout)) give_up(slots);
}

void arena_hook_streams(const module *runtime) {
    arena_layout layout = find_layout(runtime);
    if (!layout.free || layout.free == STREAM_SLOT + 1 || !is_stub(layout.arena[ALLOC_SLOT])) return;
    /* Alloc and AllocOnStream both only call AllocateRawInternal. */
    word alloc = unstubbed(layout.arena[ALLOC_SLOT]);
    for (word *slots = layout.data.start; (slots = next_class(layout.data, slots, layout.arena[-1]));)
        if (slots != layout.arena && !direct_calls_hook(runtime, alloc, on_raw_alloc, intern_text("BFCArena::Alloc")))
            give_up(slots);
}

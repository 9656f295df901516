#include "hooks/vendor.h"

#include <stdio.h>
#include <stdlib.h>

#include "hooks/malloc.h"
#include "linker/got_patch.h"
#include "ort/handles.h"
#include "ort/refcounts.h"

enum { SUCCESS_ZERO, SUCCESS_POINTER, SUCCESS_ALWAYS, RETURN_VALUE = -1, LOWEST_POINTER = 4096 };

typedef struct {
    int index, indirect, bits;
} location;

/* One side of a pair. */
typedef struct {
    char symbol[256];
    u32 name;
    u8 type;
    location handle;
    int success, size, counted, ends_with_block;
} side;

static word read_handle(frame *f, word result, location where) {
    word value = where.index == RETURN_VALUE ? result : *argument(f, where.index);
    if (where.indirect && value) value = where.bits == 32 ? *(u32 *)value : *(word *)value;
    return where.bits == 32 ? (u32)value : value;
}

/* Small integers are handles too, so each type has keys of its own. */
static u64 key_for(u8 type, word handle) {
    return KEY_VENDOR | (u64)type << 54 | (handle >> 54 ? mix(0, handle) >> 10 : handle);
}

static void leave_vendor(UNUSED const bool *mark) { self.in_vendor_call = false; }

static word on_create(frame *f, const binding *b) {
    const side *s = (const side *)b->data;
    /* A library may forward to another that exports the same name. */
    if (!recording() || self.in_vendor_call) return pass_through(f, b);
    ON_LEAVING(call_leave) call c = {.from = &f->from, .function = s->name};
    call_enter(&c, false);
    ON_LEAVING(leave_vendor) UNUSED const bool mark = self.in_vendor_call = true;
    word result = arch_forward(f, b->original);
    bool made = s->success == SUCCESS_ZERO ? !(int)result : s->success == SUCCESS_ALWAYS || result >= LOWEST_POINTER;
    if (!made || !LOAD(gate.open)) return result;
    word handle = read_handle(f, result, s->handle);
    if (!handle && s->handle.bits == 64) return result;
    u64 key = s->ends_with_block ? heap_block_around(handle) : key_for(s->type, handle);
    if (!key) storage_mark(STATUS_UNFOLLOWED);
    else if (s->counted) references_add(&c, s->type, key);
    else handles_create(call_creation(&c), s->type, key, s->size >= 0 ? *argument(f, s->size) : 0, false);
    return result;
}

static word on_destroy(frame *f, const binding *b) {
    const side *s = (const side *)b->data;
    if (!recording() || self.in_vendor_call) return pass_through(f, b);
    ON_LEAVING(call_leave) call c = {.from = &f->from, .function = s->name};
    call_enter(&c, false);
    u64 key = key_for(s->type, read_handle(f, 0, s->handle));
    if (s->counted) references_drop(&c, key);
    else handles_end(key);
    ON_LEAVING(leave_vendor) UNUSED const bool mark = self.in_vendor_call = true;
    return arch_forward(f, b->original);
}

static bool add_side(const char *line) {
    side s = {0};
    char role, resource[256], release[256];
    if (sscanf(line, "%c\t%255[^\t]\t%255[^\t]\t%255[^\t]\t%d %d %d %d %d %d %d", &role, s.symbol, resource, release,
               &s.handle.index, &s.handle.indirect, &s.handle.bits, &s.success, &s.size, &s.counted,
               &s.ends_with_block) != 11 ||
        s.handle.index >= MAX_ARGUMENTS || s.size >= MAX_ARGUMENTS)
        return false;
    if (imports_wanted_by_dlsym(s.symbol)) return true;
    s.name = intern_text(s.symbol);
    s.type = intern_type(resource, release);
    static side sides[512];
    static size_t count;
    if (!s.type || count == LENGTH(sides)) return false;
    side *kept = &sides[count++];
    *kept = s;
    /* A destroy counts wherever it is called, unless it drops one of the vendor's own references. */
    u32 flags =
        HOOK_BY_DLSYM | (role == '+' || s.counted ? HOOK_NOT_IN_VENDORS : 0) | (role == '+' ? HOOK_DEFINES_VENDOR : 0);
    return imports_add(kept->symbol, role == '+' ? FRAMED(on_create) : FRAMED(on_destroy), (word)kept, flags);
}

bool vendor_add_pairs(const char *text) {
    for (; *text; text = strchr(text, '\n') + 1)
        if (!strchr(text, '\n') || !add_side(text)) return false;
    return true;
}

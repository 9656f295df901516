#include "hooks/vendor.h"

#include <stdio.h>
#include <string.h>

#include "hooks/vendor_capture.h"
#include "hooks/vendor_contexts.h"
#include "hooks/vendor_keys.h"
#include "hooks/vendor_lookup.h"
#include "hooks/vendor_sizes.h"
#include "ledger/heap_table.h"
#include "linker/got_patch.h"
#include "ort/arena.h"
#include "ort/handles.h"
#include "ort/refcounts.h"

enum { SUCCESS_ZERO, SUCCESS_POINTER, SUCCESS_ALWAYS, RETURN_VALUE = -1, NO_ARGUMENT = -1, LOWEST_POINTER = 4096 };

typedef struct {
    int index, indirect, bits;
} location;

/* One side of a pair, or a function that only ends contexts, which has no type. */
typedef struct side {
    char symbol[256];
    u32 name;
    u8 type;
    bool creates, ends_capture;
    location handle;
    int counted;
    int size; /* the argument that holds a byte count */
    context_effect effect;
    /* Of a create. */
    int success, ends_with_block, in_context, traits;
    size_formula formula;
    /* Of a destroy. */
    struct side *next; /* the same function, for another type. Published last, since hooks read it without a lock */
} side;

static side sides[1024];
static size_t side_count;

static word read_handle(frame *f, word result, location where) {
    word value = where.index == RETURN_VALUE ? result : *argument(f, where.index);
    if (where.indirect && value) value = where.bits == 32 ? *(u32 *)value : *(word *)value;
    return where.bits == 32 ? (u32)value : value;
}

static u64 read_size(frame *f, const side *s) {
    if (s->formula) return s->formula(f);
    return s->size == NO_ARGUMENT ? 0 : *argument(f, s->size);
}

static void leave_vendor(const word *arena) {
    self.in_vendor_call = false;
    self.arena = *arena;
}

/* What a driver takes for itself while an arena grows is none of the arena's regions or tables. */
static word forward(frame *f, const binding *b, const side *s) {
    ON_LEAVING(leave_vendor) const word arena = self.arena;
    self.in_vendor_call = true;
    self.arena = 0;
    return s->effect ? s->effect(f, b->original) : arch_forward(f, b->original);
}

static u64 key_for(const side *s, word handle) {
    if (s->ends_with_block) return heap_block_around(handle);
    if (s->counted) return vendor_key(s->type, handle);
    return vendor_new_key(s->type, s->in_context ? contexts_current_scope() : NO_SCOPE, handle);
}

static word on_create(frame *f, const binding *b) {
    const side *s = (const side *)b->data;
    /* A library may forward to another that exports the same name. */
    if (!recording() || self.in_vendor_call) return pass_through(f, b);
    bool is_region = s->traits & TRAIT_ADDRESS && self.arena;
    ON_LEAVING(call_leave) call c = {.from = &f->from, .function = s->name};
    c.traits = (u16)(s->traits | (is_region ? TRAIT_ARENA | TRAIT_REGION : 0));
    call_enter(&c, false);
    word result = forward(f, b, s);
    bool made = s->success == SUCCESS_ZERO ? !(int)result : s->success == SUCCESS_ALWAYS || result >= LOWEST_POINTER;
    if (!made || !LOAD(gate.open)) return result;
    word handle = read_handle(f, result, s->handle);
    if ((!handle && s->handle.bits == 64) || (s->ends_capture && capture_hands_back(handle))) return result;
    u64 key = key_for(s, handle);
    if (!key) storage_mark(STATUS_UNFOLLOWED);
    else if (s->counted) references_add(&c, s->type, key);
    else handles_create(call_creation(&c), s->type, key, read_size(f, s), false);
    creation region = key && is_region ? handles_creation(call_creation(&c), s->type) : (creation){0};
    if (region.site) arena_add_region(handle, read_size(f, s), region);
    return result;
}

static word on_destroy(frame *f, const binding *b) {
    const side *first = (const side *)b->data;
    if (!recording() || self.in_vendor_call) return pass_through(f, b);
    ON_LEAVING(call_leave) call c = {.from = &f->from, .function = first->name, .releases = true};
    call_enter(&c, false);
    for (const side *s = first; s; s = OBSERVE(s->next)) {
        if (!s->type) continue;
        word handle = read_handle(f, 0, s->handle);
        if (s->counted) references_drop(&c, vendor_key(s->type, handle));
        else if (s->size != NO_ARGUMENT) vendor_end_range(s->type, handle, *argument(f, s->size));
        else vendor_end(s->type, handle);
    }
    return forward(f, b, first);
}

static context_effect effect_of(const char *symbol) {
    const context_function *known = context_functions;
    while (known->symbol && strcmp(known->symbol, symbol)) known++;
    return known->effect;
}

static side *keep(const side *s) {
    if (side_count == LENGTH(sides)) return NULL;
    sides[side_count] = *s;
    return &sides[side_count++];
}

/* A user's pair may name a destroy function that a built-in pair has too, and must not take it away from that. */
static bool add_meaning(const side *s) {
    side *last = sides;
    while (last < sides + side_count && strcmp(last->symbol, s->symbol)) last++;
    if (last == sides + side_count || last->creates) return true;
    while (last->type != s->type && last->next) last = last->next;
    if (last->type == s->type) return true;
    side *kept = keep(s);
    PUBLISH(last->next, kept);
    return kept;
}

static bool hook(side s) {
    s.name = intern_text(s.symbol);
    s.effect = effect_of(s.symbol);
    s.ends_capture = strstr(s.symbol, "StreamEndCapture");
    side *kept = keep(&s);
    /* A destroy counts wherever it is called, unless it drops one of the vendor's own references. */
    u32 flags =
        HOOK_BY_DLSYM | (s.creates || s.counted ? HOOK_NOT_IN_VENDORS : 0) | (s.creates ? HOOK_DEFINES_VENDOR : 0);
    return kept && imports_add(kept->symbol, s.creates ? FRAMED(on_create) : FRAMED(on_destroy), (word)kept, flags);
}

static bool read_create(const char *text, side *s) {
    int formula, is_address, on_device;
    if (sscanf(text, "%d %d %d %d %d %d", &s->success, &s->ends_with_block, &s->in_context, &formula, &is_address,
               &on_device) != 6)
        return false;
    s->traits = (is_address ? TRAIT_ADDRESS : 0) | (on_device ? TRAIT_DEVICE : 0);
    s->formula = vendor_size_formula(formula);
    return true;
}

static bool add_side(const char *line) {
    side s = {.creates = *line == '+'};
    char resource[256], release[256];
    int rest;
    if (sscanf(line, "%*c\t%255[^\t]\t%255[^\t]\t%255[^\t]\t%d %d %d %d %d%n", s.symbol, resource, release,
               &s.handle.index, &s.handle.indirect, &s.handle.bits, &s.counted, &s.size, &rest) != 8 ||
        s.handle.index >= MAX_ARGUMENTS || s.size >= MAX_ARGUMENTS || (s.creates && !read_create(line + rest, &s)))
        return false;
    bool hooked = imports_wanted_by_dlsym(s.symbol);
    if (hooked && s.creates) return true;
    s.type = intern_type(resource, release);
    return s.type && (hooked ? add_meaning(&s) : hook(s));
}

/* Those that no pair has named. */
static bool add_context_functions(void) {
    for (const context_function *known = context_functions; known->symbol; known++) {
        side s = {0};
        snprintf(s.symbol, sizeof s.symbol, "%s", known->symbol);
        if (!imports_wanted_by_dlsym(s.symbol) && !hook(s)) return false;
    }
    return true;
}

bool vendor_add_pairs(const char *text) {
    for (; *text; text = strchr(text, '\n') + 1)
        if (!strchr(text, '\n') || !add_side(text)) return false;
    return add_context_functions() && vendor_hook_lookups() && vendor_hook_captures();
}

#include "linker/classes.h"

#include <string.h>

#include "linker/elf_image.h"

enum { DEEPEST_CLASS = 16 };

span class_data(const module *m) {
    for (const Elf64_Phdr *s = m->segments; s < m->segments + m->segment_count; s++) {
        word start = m->base + s->p_vaddr;
        if (s->p_type == PT_GNU_RELRO)
            return (span){(word *)((start + 7) & ~(word)7), (word *)((start + s->p_memsz) & ~(word)7)};
    }
    return (span){0};
}

static bool holds(span data, word address, size_t words) {
    return address % sizeof(word) == 0 && address >= (word)data.start && address <= (word)(data.end - words);
}

/* Type information is a vtable pointer, the name, then the bases. */
bool is_named(const word *type, const char *name) {
    return image_access((word)&type[1]) && image_access(type[1]) && !strcmp((const char *)type[1], name);
}

static bool is_kind(const word *type, const char *kind) {
    const word *vtable = (const word *)type[0];
    return type[0] % sizeof(word) == 0 && image_access((word)(vtable - 1)) && is_named((const word *)vtable[-1], kind);
}

bool begins_with(span data, word address, word base, int depth) {
    const word *type = (const word *)address;
    if (address == base) return true;
    if (depth == DEEPEST_CLASS || !holds(data, address, 3)) return false;
    if (is_kind(type, "N10__cxxabiv120__si_class_type_infoE")) return begins_with(data, type[2], base, depth + 1);
    size_t count = is_kind(type, "N10__cxxabiv121__vmi_class_type_infoE") ? type[2] >> 32 : 0;
    /* Each base is followed by its offset above 8 bits of flags, of which the lowest says that it is virtual. */
    for (const word *at = type + 3; count-- && holds(data, (word)at, 2); at += 2)
        if (!(at[1] >> 8) && !(at[1] & 1) && begins_with(data, at[0], base, depth + 1)) return true;
    return false;
}

bool may_be_vtable(span data, const word *at) { return !at[0] && holds(data, at[1], 2); }

word *class_vtable(span data, const char *name) {
    for (word *at = data.start; at + 2 < data.end; at++)
        if (may_be_vtable(data, at) && image_access(at[2]) & PF_X && is_named((const word *)at[1], name)) return at + 2;
    return NULL;
}

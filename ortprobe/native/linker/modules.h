/* The loaded libraries: where each lies, what it defines, and its role. Look-ups take no lock. */
#pragma once

#include <link.h>

#include "ledger/format.h"

/* A module is not one range of addresses. The kernel leaves the gaps between the segments of a program and of the
 * loader unmapped, and other libraries may come to lie in them. Ask module_covers(). */
typedef struct {
    word code_start, code_end; /* its largest segment of code, for quick look-ups; `code_end` is 0 if not in use */
    word start, end;           /* around all its segments; `end` is 0 in an entry that is not in use */
    word base;
    u32 flags;
    u32 id; /* in the log; 0 before there is a ledger */
    bool is_tracer, serves_a_language;
    bool present;    /* seen by the current scan */
    bool has_called; /* any thread sets it, and the next scan acts on it */
    bool hooked_as_client;
    u64 name_hash;
    const char *name;
    const Elf64_Phdr *segments;
    size_t segment_count;
    const u8 *eh_frame_hdr;
    const Elf64_Sym *symbols;
    const char *strings;
    const u32 *gnu_hash, *sysv_hash;
    struct {
        Elf64_Rela *first, *end;
    } relocations[2];
    /* One patched import. If it has changed, the library may have been unloaded and loaded again unseen. */
    word *sample_slot, sample_value;
    u32 hooks_seen;
    /* The loaded segments. A copy, since a look-up may come after the library has gone. */
    struct {
        word start, size;
    } ranges[8];
} module;

enum { MAX_MODULES = 4096 };
extern module modules[MAX_MODULES];
extern size_t module_count;
/* Whether some `has_called` was set since the last scan. */
extern bool modules_have_new_caller;

#define FOR_EACH_MODULE(m)                                                                                             \
    for (module *m = modules; m < modules + module_count; m++)                                                         \
        if (m->end)

bool module_covers(const module *m, word address);
module *module_search(word address);
extern u16 module_hints[1024];

INLINE module *module_at(word address) {
    module *m = &modules[LOAD(module_hints[(address >> 16) % LENGTH(module_hints)])];
    ADDRESS_ONCE(m);
    return LIKELY(address < OBSERVE(m->code_end) && address >= m->code_start) ? m : module_search(address);
}

INLINE u32 module_flags_at(word address) {
    const module *m = module_at(address);
    return m ? LOAD(m->flags) : 0;
}

/* Python's own frames say nothing to the user, and differ from one call of a function to the next. */
INLINE bool module_ends_stacks(const module *m) {
    return !m || m->is_tracer || m->flags & (MODULE_INTERPRETER | MODULE_FFI);
}

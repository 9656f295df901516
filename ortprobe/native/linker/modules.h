/* The loaded libraries: where each lies, what it defines, and its role. Look-ups take no lock. */
#pragma once

#include <link.h>

#include "ledger/format.h"

typedef struct {
    word start, end; /* `end` is 0 in an entry that is not in use */
    word base;
    u32 flags;
    u32 id; /* in the log; 0 before there is a ledger */
    bool is_tracer;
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
} module;

enum { MAX_MODULES = 4096 };
extern module modules[MAX_MODULES];
extern size_t module_count;
/* Whether some `has_called` was set since the last scan. */
extern bool modules_have_new_caller;

#define FOR_EACH_MODULE(m)                                                                                             \
    for (module *m = modules; m < modules + module_count; m++)                                                         \
        if (m->end)

module *module_search(word address);
extern u16 module_hints[1024];

INLINE module *module_at(word address) {
    module *m = &modules[LOAD(module_hints[(address >> 16) % LENGTH(module_hints)])];
    ADDRESS_ONCE(m);
    return LIKELY(address < OBSERVE(m->end) && address >= m->start) ? m : module_search(address);
}

INLINE u32 module_flags_at(word address) {
    const module *m = module_at(address);
    return m ? LOAD(m->flags) : 0;
}

/* Python's own frames say nothing to the user, and differ from one call of a function to the next. */
INLINE bool module_ends_stacks(const module *m) {
    return !m || m->is_tracer || m->flags & (MODULE_INTERPRETER | MODULE_FFI);
}

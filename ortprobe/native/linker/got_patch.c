#include "linker/got_patch.h"

#include <string.h>

#include "ledger/intern.h"
#include "linker/elf_image.h"
#include "linker/module_roles.h"

typedef struct {
    const char *name;
    route how;
    word data;
    u32 flags, number;
    frame_handler for_clients;
} hook;

enum { SLOTS = 2048 };

/* Only ever added to, and `name` is published last, so the dlsym hook reads it without a lock. */
static hook hooks[SLOTS];
static u32 hook_count;

static hook *slot_for(const char *name) {
    u32 hash = 0;
    /* Mangled names can be kilobytes long. */
    for (int i = 0; i < 32 && name[i]; i++) hash = hash * 31 + (u8)name[i];
    for (;; hash++) {
        hook *h = &hooks[hash % SLOTS];
        const char *taken = OBSERVE(h->name);
        if (!taken || !strcmp(taken, name)) return h;
    }
}

bool imports_add(const char *name, route how, word data, u32 flags) {
    hook *h = slot_for(name);
    if (h->name) return true;
    if (hook_count == SLOTS / 2) return false;
    *h = (hook){NULL, how, data, flags, ++hook_count, NULL};
    PUBLISH(h->name, name);
    return true;
}

void imports_add_for_clients(const char *name, frame_handler handler) { slot_for(name)->for_clients = handler; }

static bool is_python(const module *m) { return m->flags & (MODULE_INTERPRETER | MODULE_FFI | MODULE_EXTENSION); }

static bool applies(const hook *h, const module *m) {
    if (!h->how.handler) return false;
    if (h->flags & HOOK_NOT_IN_PYTHON && is_python(m) && !(m->flags & MODULE_RUNTIME)) return false;
    if (h->flags & HOOK_NOT_IN_SYSTEM && m->flags & MODULE_SYSTEM) return false;
    if (h->flags & HOOK_NOT_IN_ALLOCATORS && m->flags & MODULE_SYSTEM && image_defines(m, "malloc")) return false;
    if (h->flags & HOOK_NOT_IN_VENDORS && m->flags & MODULE_VENDOR && !(m->flags & MODULE_PROGRAM)) return false;
    /* The methods of another package that has an ORT linked in are no API calls. */
    return !(h->flags & HOOK_ONLY_IN_RUNTIMES) || (m->flags & MODULE_RUNTIME && !is_python(m));
}

static word data_for(const hook *h, word importer) {
    word told = h->flags & HOOK_TELLS_OWNER ? IMPORTER_OWNED : 0;
    if (h->flags & HOOK_TELLS_OPERATORS) told |= IMPORTER_SHARES_OPERATORS;
    if (h->flags & HOOK_TELLS_PYTHON) told |= IMPORTER_PYTHON;
    return h->data | (importer & told);
}

static word first_definition(const char *name) {
    FOR_EACH_MODULE(m) {
        word found = image_defines(m, name);
        if (found) return found;
    }
    return 0;
}

/* An import that is still unbound points back into its own library. Calling that target would make the loader
 * overwrite the hook, so the relocation is aimed at the stub's `original` instead: the loader binds that. */
static binding *bind_later(const module *m, Elf64_Rela *r, const hook *h, word target, word data) {
    if (arch_binds_when_called(target)) {
        binding *b = stub_new(h->how, target, data, m->base + r->r_offset);
        if (b && image_write(&r->r_offset, (word)&b->original - m->base)) return b;
    }
    word found = first_definition(h->name);
    return found ? stub_shared(h->how, found, data) : NULL;
}

/* The slot that a relocation was for, before bind_later() aimed it elsewhere. It is the stub's anchor. */
static word *first_slot(const module *m, const Elf64_Rela *r) {
    word address = m->base + r->r_offset, index = (address - (word)bindings) / sizeof(binding);
    return (word *)(index < STUB_COUNT ? bindings[index].anchor & ~(word)1 : address);
}

/* The program may since have stored something else in a variable that began as a function's address. */
static bool still_is(word target, const char *name) {
    const module *home = module_at(target);
    return home && (image_defines(home, name) == target || (home->flags & MODULE_PROGRAM && image_imports(home, name)));
}

/* Only a hook for clients does, and only once. */
static bool goes_in_front(const hook *h, word stub) {
    return h->how.handler == FRAMED(h->for_clients).handler &&
           bindings[(stub - (word)arch_stubs) / STUB_SIZE].handler != h->how.handler;
}

static void note_hooked(const hook *h) {
    if (h->flags & HOOK_BY_DLSYM) intern_entry(ENTRY_HOOKED, 0, h->name, (u32)strlen(h->name), NULL, NULL);
}

static void patch(module *m, Elf64_Rela *r, word *slot, const hook *h, word importer) {
    word type = ELF64_R_TYPE(r->r_info);
    if (!module_covers(m, (word)slot) || (word)slot % sizeof(word)) return;
    word target = *slot, data = data_for(h, importer);
    if (!target || (is_stub(target) && !goes_in_front(h, target))) return;
    if (type == RELOC_DATA && (r->r_addend || !still_is(unstubbed(target), h->name))) return;
    bool unbound = type == RELOC_SLOT && module_covers(m, target) && image_defines(m, h->name) != target;
    binding *b = unbound ? bind_later(m, r, h, target, data) : stub_shared(h->how, target, data);
    if (!b && unbound && !first_definition(h->name)) return;
    note_hooked(h);
    if (!b || !image_write(slot, stub_address(b))) storage_mark(STATUS_UNHOOKED);
    else if (type != RELOC_DATA) {
        m->sample_slot = slot;
        m->sample_value = stub_address(b);
    }
}

static bool shares_operators(const module *m) {
    static const char *const operators[] = {"_Znwm", "_Znam", "_ZdlPv", "_ZdaPv"};
    for (size_t i = 0; i < LENGTH(operators); i++)
        if (image_defines(m, operators[i])) return false;
    return image_imports(m, "_Zn") || image_imports(m, "_Zd");
}

void imports_patch(module *m) {
    bool new_client = m->flags & MODULE_CLIENT && !m->hooked_as_client;
    if ((m->hooks_seen == hook_count && !new_client) || m->is_tracer || !m->symbols) return;
    /* Before glibc 2.32 the loader imports malloc, for its own lists and for threads' storage. */
    if (image_defines(m, "_rtld_global")) return;
    for (const hook *h = hooks; h < hooks + SLOTS; h++)
        if (h->flags & HOOK_DEFINES_VENDOR && !(m->flags & MODULE_VENDOR) && image_defines(m, h->name))
            module_add_flags(m, MODULE_VENDOR);
    word importer = m->flags & MODULE_OWNED ? IMPORTER_OWNED : 0;
    if (shares_operators(m)) importer |= IMPORTER_SHARES_OPERATORS;
    if (is_python(m) && !(m->flags & MODULE_RUNTIME)) importer |= IMPORTER_PYTHON;
    for (int table = 0; table < 2; table++)
        for (Elf64_Rela *r = m->relocations[table].first; r < m->relocations[table].end; r++) {
            word type = ELF64_R_TYPE(r->r_info);
            if (type != RELOC_SLOT && type != RELOC_GOT && type != RELOC_DATA) continue;
            const Elf64_Sym *symbol = &m->symbols[ELF64_R_SYM(r->r_info)];
            if (ELF64_ST_TYPE(symbol->st_info) == STT_OBJECT) continue;
            const hook *h = slot_for(m->strings + symbol->st_name);
            if (h->number > m->hooks_seen && applies(h, m)) patch(m, r, (word *)(m->base + r->r_offset), h, importer);
            if (new_client && h->for_clients) {
                hook second = *h;
                second.how = FRAMED(h->for_clients);
                patch(m, r, first_slot(m, r), &second, importer);
            }
        }
    m->hooks_seen = hook_count;
    m->hooked_as_client |= new_client;
}

bool imports_survive(module *m) {
    if (!m->sample_slot || *m->sample_slot == m->sample_value) return true;
    m->sample_slot = NULL;
    m->hooks_seen = 0;
    m->hooked_as_client = false;
    for (int table = 0; table < 2; table++)
        for (const Elf64_Rela *r = m->relocations[table].first; r < m->relocations[table].end; r++) {
            word type = ELF64_R_TYPE(r->r_info), slot = m->base + r->r_offset;
            if ((type == RELOC_SLOT || type == RELOC_GOT) && (!module_covers(m, slot) || is_stub(*(word *)slot)))
                return true;
        }
    return false;
}

word imports_bound_to(const module *m, const char *name) {
    for (const Elf64_Rela *r = m->relocations[1].first; r < m->relocations[1].end; r++) {
        const Elf64_Sym *symbol = &m->symbols[ELF64_R_SYM(r->r_info)];
        if (ELF64_R_TYPE(r->r_info) != RELOC_SLOT || strcmp(m->strings + symbol->st_name, name)) continue;
        word target = unstubbed(LOAD(*first_slot(m, r)));
        const module *home = module_at(target);
        return home && image_defines(home, name) == target ? target : 0;
    }
    return 0;
}

bool imports_wanted_by_dlsym(const char *name) {
    const hook *h = slot_for(name);
    return OBSERVE(h->name) && h->flags & HOOK_BY_DLSYM;
}

word imports_wrap(const char *name, word function, word pc) {
    const hook *h = slot_for(name);
    const module *m = module_at(pc);
    if (is_stub(function) || (m && !applies(h, m))) return function;
    binding *b = stub_shared(h->how, function, h->data);
    note_hooked(h);
    if (!b) storage_mark(STATUS_UNHOOKED);
    return b ? stub_address(b) : function;
}

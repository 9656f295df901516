#include "region/statics.h"

#include <string.h>

#include "ledger/handle_table.h"
#include "ledger/thread.h"
#include "library_watch.h"
#include "linker/elf_image.h"
#include "linker/stubs.h"

/* The epochs of the latest initialisers. A region that runs more of them takes the earliest for leaks. */
static u64 spans[4096];
/* Atomic, because threads initialise different statics at once. */
static u32 span_count;
static int64_t static_references;

/* The outermost initialiser that this thread is in. */
static __thread struct {
    u32 depth, epoch;
    int64_t references;
} current __attribute__((tls_model("initial-exec")));

static int64_t live_references(void) {
    INSIDE_TRACER;
    int64_t count = 0;
    for (shard *s = ledger->handles; s < ledger->handles + SHARDS; s++) {
        spin_lock(&s->lock);
        FOR_EACH_RECORD(handle_record, r, s) count += r->state == HANDLE_LIVE && ~r->key >= KEY_REFERENCE;
        spin_unlock(&s->lock);
    }
    return count;
}

static void enter(void) {
    if (current.depth++ || !recording()) return;
    current.references = live_references();
    current.epoch = ADD(ledger->epoch, 1);
}

static void leave(UNUSED const bool *unused) {
    /* The guard may have been taken before the hook was in place. */
    if (!current.depth || --current.depth || !current.epoch || !recording()) return;
    STORE(spans[ADD(span_count, 1) % LENGTH(spans)], (u64)current.epoch << 32 | ADD(ledger->epoch, 1));
    ADD(static_references, live_references() - current.references);
    current.epoch = 0;
}

typedef word (*guard_function)(word, word);

static word on_guard_acquire(word guard, UNUSED word second, UNUSED word third, const binding *b) {
    word must_initialise = ((guard_function)b->original)(guard, 0);
    if ((int)must_initialise) enter();
    return must_initialise;
}

static word on_guard_end(word guard, UNUSED word second, UNUSED word third, const binding *b) {
    leave(NULL);
    return ((guard_function)b->original)(guard, 0);
}

static __thread void (*once_function)(void) __attribute__((tls_model("initial-exec")));

static void run_once(void) {
    ON_LEAVING(leave) UNUSED const bool entered = true;
    enter();
    once_function();
}

/* Programs call this again and again, so only the run of `function` is followed. */
static word on_once(word control, word function, UNUSED word third, const binding *b) {
    once_function = (void (*)(void))function;
    return ((guard_function)b->original)(control, (word)run_once);
}

/* ORT's own statics are hooks/static_init.c's business. */
static bool is_programs(const module *m) {
    return m->flags & MODULE_PROGRAM || !(m->is_tracer || m->flags & (MODULE_SYSTEM | MODULE_RUNTIME));
}

static void patch(const module *m, const char *name, route how, word original) {
    for (int table = 0; table < 2; table++)
        for (const Elf64_Rela *r = m->relocations[table].first; r < m->relocations[table].end; r++) {
            word type = ELF64_R_TYPE(r->r_info), slot = m->base + r->r_offset;
            if ((type != RELOC_SLOT && type != RELOC_GOT) || !module_covers(m, slot)) continue;
            if (strcmp(m->strings + m->symbols[ELF64_R_SYM(r->r_info)].st_name, name)) continue;
            binding *b = is_stub(*(word *)slot) ? NULL : stub_shared(how, original, 0);
            if (b) image_write((word *)slot, stub_address(b));
        }
}

static word first_definition(const char *name) {
    FOR_EACH_MODULE(m)
        if (image_defines(m, name)) return image_defines(m, name);
    return 0;
}

/* These are no hooks of got_patch.c's, so that a program without regions keeps its imports as they are. */
void statics_follow(void) {
    const struct {
        const char *name;
        route how;
    } hooks[] = {{"__cxa_guard_release", DIRECT(on_guard_end)},
                 {"__cxa_guard_abort", DIRECT(on_guard_end)},
                 {"__cxa_guard_acquire", DIRECT(on_guard_acquire)},
                 {"pthread_once", DIRECT(on_once)}};
    static u32 followed[MAX_MODULES];
    INSIDE_TRACER;
    libraries_lock();
    FOR_EACH_MODULE(m) {
        if (followed[m - modules] == m->id || !m->symbols || !is_programs(m)) continue;
        followed[m - modules] = m->id;
        for (size_t i = 0; i < LENGTH(hooks); i++) {
            word original = first_definition(hooks[i].name);
            if (original) patch(m, hooks[i].name, hooks[i].how, original);
        }
    }
    libraries_unlock();
}

bool statics_made_in(u32 epoch) {
    for (size_t i = 0; i <= LOAD(span_count) && i < LENGTH(spans); i++) {
        u64 span = LOAD(spans[i]);
        if (epoch >= span >> 32 && epoch < (u32)span) return true;
    }
    return false;
}

int64_t statics_other_references(void) { return live_references() - LOAD(static_references); }

static __attribute__((no_sanitize("address", "thread"))) bool module_holds(const module *m, word address) {
    for (const Elf64_Phdr *s = m->segments; s < m->segments + m->segment_count; s++) {
        if (s->p_type != PT_LOAD || !(s->p_flags & PF_W)) continue;
        word start = m->base + s->p_vaddr;
        for (word at = (start + 7) & ~(word)7; at + sizeof(word) <= start + s->p_memsz; at += sizeof(word))
            if (*(const word *)at == address) return true;
    }
    return false;
}

bool statics_hold(word address) {
    bool held = false;
    libraries_lock();
    FOR_EACH_MODULE(m) held = held || (is_programs(m) && module_holds(m, address));
    libraries_unlock();
    return held;
}

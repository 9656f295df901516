/* mmap, munmap and mremap. A mapping can be unmapped in parts. */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "hooks/application.h"
#include "hooks/os_resources.h"
#include "ledger/tally.h"

static u32 mmap_text;

static word page_end(word address) { return (address + (word)getpagesize() - 1) & ~((word)getpagesize() - 1); }

static system_record *overlapping(shard *s, word start, word end) {
    system_record *exact = table_find(s, SYSTEM, system_key(SITE_MAPPING, start));
    if (exact) return exact;
    FOR_EACH_RECORD(system_record, r, s)
        if (system_kind(r) == SITE_MAPPING && system_number(r) < end && start < system_number(r) + r->size) return r;
    return NULL;
}

/* Forgets a range and keeps what lies outside it. Returns one of the records that it met, if any. */
static bool cut(word start, word length, system_record *met) {
    word end = page_end(start + length);
    bool found = false;
    shard *s = system_lock();
    for (system_record *r; end > start && (r = overlapping(s, start, end));) {
        *met = *r;
        found = true;
        word first = system_number(r), last = first + r->size;
        system_end(r);
        system_record rest = *met;
        rest.size = start - first;
        if (first < start) system_store(system_key(SITE_MAPPING, first), &rest);
        rest.size = last - end;
        if (last > end) system_store(system_key(SITE_MAPPING, end), &rest);
        if (first <= start && page_end(last) >= end) break;
    }
    system_unlock();
    return found;
}

/* Whether it is the application's memory, such as a pool of Python's objects, and no mere reservation. */
static bool is_sampled(const frame *f) {
    return f->registers[2] & PROT_WRITE && application_wants(f->registers[1]);
}

static bool is_shared_memory(const char *path) { return !strncmp(path, "/memfd:", 7) || !strncmp(path, "/dev/shm/", 9); }

static word on_mmap(frame *f, const binding *b) {
    if (!recording()) return pass_through(f, b);
    word length = f->registers[1];
    int flags = (int)f->registers[3];
    bool is_file = !(flags & MAP_ANONYMOUS);
    u16 traits;
    bool is_wanted = system_wanted(b->data, is_file, &traits);
    /* A mapping at a fixed address fills a part of a range that its caller holds already, and goes with that. */
    if (flags & MAP_FIXED || !(is_wanted || watching) || !system_recording()) return pass_through(f, b);
    word address = call_original(f, b);
    if (address == (word)MAP_FAILED) return address;
    int saved = errno;
    system_record record = {.size = length, .extra = f->registers[5]};
    if (is_file) system_read_path((int)f->registers[4], &record);
    /* A file in memory is anonymous memory by another name. .NET keeps its code in one, and ZGC its heap. */
    if (!strncmp(record.path, "/memfd:", 7)) is_wanted = system_wanted(b->data, false, &traits);
    creation created = is_wanted ? creation_here(SITE_MAPPING, mmap_text, traits, &f->from) : (creation){0};
    system_add(SITE_MAPPING, address, &record, created);
    if (is_file && self.tally) self.tally->mapped += length;
    if ((!is_file || is_shared_memory(record.path)) && !(created.site && working_for_runtime()) && is_sampled(f))
        application_add(flags & MAP_SHARED ? SITE_SHARED : SITE_APPLICATION, address, length, &f->from);
    errno = saved;
    return address;
}

static word on_munmap(frame *f, const binding *b) {
    system_record unused;
    bool valid = f->registers[0] == page_end(f->registers[0]);
    if (!valid || !system_recording()) return pass_through(f, b);
    cut(f->registers[0], f->registers[1], &unused);
    application_forget(f->registers[0]);
    return pass_through(f, b);
}

static word on_mremap(frame *f, const binding *b) {
    system_record record;
    word *r = f->registers;
    if (!system_recording()) return pass_through(f, b);
    application_forget(r[0]);
    if (!cut(r[0], r[1], &record)) return pass_through(f, b);
    word address = call_original(f, b);
    bool moved = address != (word)MAP_FAILED;
    record.size = moved ? r[2] : r[1];
    system_lock();
    system_store(system_key(SITE_MAPPING, moved ? address : r[0]), &record);
    system_unlock();
    return address;
}

void mappings_start(void) {
    mmap_text = intern_text("mmap");
    imports_add("mmap", FRAMED(on_mmap), 0, HOOK_NOT_IN_ALLOCATORS | HOOK_TELLS_OWNER);
    imports_add("mmap64", FRAMED(on_mmap), 0, HOOK_NOT_IN_ALLOCATORS | HOOK_TELLS_OWNER);
    imports_add("munmap", FRAMED(on_munmap), 0, HOOK_NOT_IN_ALLOCATORS | HOOK_BY_DLSYM);
    imports_add("mremap", FRAMED(on_mremap), 0, HOOK_NOT_IN_ALLOCATORS);
}

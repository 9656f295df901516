#include "hooks/unload.h"

#include <string.h>
#include <sys/mman.h>

#include "ledger/thread.h"
#include "linker/elf_image.h"
#include "linker/got_patch.h"

/* Beyond this a library's data is tables and kernels, and copying it would cost more than it tells. */
enum { LARGEST = 16 << 20 };

/* The loader's own lock guards these, since a library's destructors run under it. */
static struct {
    u32 module;
    char *data;
    size_t size;
} copies[256];

static void copy_variables(const module *m) {
    size_t index = 0, size = 0;
    while (index < LENGTH(copies) && copies[index].module && copies[index].module != m->id) index++;
    if (index == LENGTH(copies)) return;
    for (const Elf64_Phdr *s = m->segments; s < m->segments + m->segment_count; s++)
        if (s->p_type == PT_LOAD && s->p_flags & PF_W && s->p_memsz <= LARGEST) size += s->p_memsz + sizeof(word);
    if (copies[index].data) munmap(copies[index].data, copies[index].size);
    char *to = copies[index].data = storage_private(copies[index].size = size);
    copies[index].module = m->id;
    for (const Elf64_Phdr *s = m->segments; to && s < m->segments + m->segment_count; s++) {
        if (s->p_type != PT_LOAD || !(s->p_flags & PF_W) || s->p_memsz > LARGEST) continue;
        word start = (m->base + s->p_vaddr) & ~(word)7, length = (m->base + s->p_vaddr + s->p_memsz - start) & ~(word)7;
        memcpy(to, (const void *)start, length);
        to += length;
    }
}

/* A sanitizer that is linked into the program checks for leaks in an exit handler, and then ends the process. A
 * position-independent program runs that handler from its __cxa_finalize, before any library has released what it
 * holds. Without that call, exit() runs it after the libraries' handlers, as in a program with a fixed address. */
static bool may_end_process_early(const module *m) { return m->flags & MODULE_PROGRAM && image_defines(m, "malloc"); }

/* A library calls __cxa_finalize as it is unloaded, with an address in its own data. */
static word on_finalize(frame *f, const binding *b) {
    const module *m = module_at(f->registers[0]);
    if (m && may_end_process_early(m)) return 0;
    /* At exit every library calls it too, but stays. dlclose is not seen if it is called through a pointer. */
    bool unloads = self.unloading || !(LOAD(ledger->status) & STATUS_EXITING);
    if (m && unloads && recording() && !(ledger->status & STATUS_SANITIZER)) {
        KEEP_ERRNO_AND_DEFER_CANCEL;
        copy_variables(m);
    }
    return pass_through(f, b);
}

void unload_start(void) { imports_add("__cxa_finalize", FRAMED(on_finalize), 0, 0); }

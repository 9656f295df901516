#include "linker/elf_image.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Keeps one thread from protecting a page again while another is about to write to it. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void image_restart(void) { mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

/* The loader has relocated these addresses, unless it could not write them, as in the vDSO. gVisor's is linked for the
 * top of the address space. */
static void read_dynamic(module *m, const Elf64_Dyn *entry, word end) {
    word values[DT_NUM] = {0}, relative = 0;
    for (; entry->d_tag != DT_NULL; entry++) {
        word value = entry->d_un.d_val, address = value >= m->start && value <= end ? value : m->base + value;
        switch (entry->d_tag) {
        case DT_SYMTAB: m->symbols = (const Elf64_Sym *)address; break;
        case DT_STRTAB: m->strings = (const char *)address; break;
        case DT_GNU_HASH: m->gnu_hash = (const u32 *)address; break;
        case DT_HASH: m->sysv_hash = (const u32 *)address; break;
        case DT_RELACOUNT: relative = value; break;
        case DT_RELA:
        case DT_JMPREL: values[entry->d_tag] = address; break;
        case DT_RELASZ:
        case DT_PLTRELSZ: values[entry->d_tag] = value; break;
        }
    }
    m->relocations[0].first = (Elf64_Rela *)(values[DT_RELA] + relative * sizeof(Elf64_Rela));
    m->relocations[0].end = (Elf64_Rela *)(values[DT_RELA] + values[DT_RELASZ]);
    m->relocations[1].first = (Elf64_Rela *)values[DT_JMPREL];
    m->relocations[1].end = (Elf64_Rela *)(values[DT_JMPREL] + values[DT_PLTRELSZ]);
}

word image_read(module *m, const struct dl_phdr_info *info) {
    word end = 0;
    size_t count = 0;
    const Elf64_Dyn *dynamic = NULL;
    m->base = info->dlpi_addr;
    m->segments = info->dlpi_phdr;
    m->segment_count = info->dlpi_phnum;
    m->start = ~(word)0;
    for (const Elf64_Phdr *s = m->segments; s < m->segments + m->segment_count; s++) {
        word address = m->base + s->p_vaddr;
        if (s->p_type == PT_DYNAMIC) dynamic = (const Elf64_Dyn *)address;
        if (s->p_type == PT_GNU_EH_FRAME) m->eh_frame_hdr = (const u8 *)address;
        if (s->p_type != PT_LOAD) continue;
        if (address < m->start) m->start = address;
        if (address + s->p_memsz > end) end = address + s->p_memsz;
        /* Segments come in order of address, so the last range can take in any that are left over. */
        if (count < LENGTH(m->ranges)) m->ranges[count++].start = address;
        m->ranges[count - 1].size = end - m->ranges[count - 1].start;
        if (s->p_flags & PF_X && s->p_memsz > m->code_end - m->code_start) {
            m->code_start = address;
            m->code_end = address + s->p_memsz;
        }
    }
    if (dynamic) read_dynamic(m, dynamic, end);
    return end;
}

static word definition(const module *m, u32 index, const char *name) {
    const Elf64_Sym *symbol = &m->symbols[index];
    bool found = symbol->st_shndx != SHN_UNDEF && !strcmp(m->strings + symbol->st_name, name);
    return found ? m->base + symbol->st_value : 0;
}

word image_defines(const module *m, const char *name) {
    word found = 0;
    if (!m->gnu_hash) {
        for (u32 i = 1; m->sysv_hash && i < m->sysv_hash[1] && !found; i++) found = definition(m, i, name);
        return found;
    }
    u32 hash = 5381, bucket_count = m->gnu_hash[0], first = m->gnu_hash[1];
    for (const char *c = name; *c; c++) hash = hash * 33 + (u8)*c;
    const u32 *buckets = m->gnu_hash + 4 + 2 * m->gnu_hash[2], *chain = buckets + bucket_count;
    for (u32 i = bucket_count ? buckets[hash % bucket_count] : 0; i && !found; i = chain[i - first] & 1 ? 0 : i + 1)
        if ((chain[i - first] | 1) == (hash | 1)) found = definition(m, i, name);
    return found;
}

bool image_imports(const module *m, const char *prefix) {
    size_t length = strlen(prefix);
    for (int table = 0; table < 2; table++)
        for (const Elf64_Rela *r = m->relocations[table].first; r < m->relocations[table].end; r++) {
            const Elf64_Sym *symbol = &m->symbols[ELF64_R_SYM(r->r_info)];
            if (symbol->st_shndx == SHN_UNDEF && !strncmp(m->strings + symbol->st_name, prefix, length)) return true;
        }
    return false;
}

u32 image_access(word address) {
    const module *m = module_at(address);
    word page_mask = ~((word)getpagesize() - 1);
    u32 access = 0;
    for (size_t i = 0; m && i < m->segment_count; i++) {
        const Elf64_Phdr *s = &m->segments[i];
        word start = m->base + s->p_vaddr, end = start + s->p_memsz;
        if (s->p_type == PT_GNU_RELRO && address >= (start & page_mask) && address < (end & page_mask)) return PF_R;
        if (s->p_type == PT_LOAD && address >= start && address < end) access = s->p_flags;
    }
    return access;
}

bool image_write(word *where, word value) {
    u32 access = image_access((word)where);
    if (!access || access & PF_W) {
        PUBLISH(*where, value);
        return true;
    }
    size_t size = (size_t)getpagesize();
    void *page = (void *)((word)where & ~(size - 1));
    int protection = PROT_READ | (access & PF_X ? PROT_EXEC : 0), saved = errno;
    pthread_mutex_lock(&mutex);
    bool ok = mprotect(page, size, protection | PROT_WRITE) == 0;
    if (ok) {
        PUBLISH(*where, value);
        mprotect(page, size, protection);
    }
    pthread_mutex_unlock(&mutex);
    errno = saved;
    return ok;
}

void image_write_all(const image_patch *patches, size_t count) {
    /* The last page of RELRO may stay writable. */
    for (; count && image_access((word)patches[count - 1].where) != PF_R; count--)
        image_write(patches[count - 1].where, patches[count - 1].value);
    if (!count) return;
    word start = (word)patches->where & ~((word)getpagesize() - 1), size = (word)(patches[count - 1].where + 1) - start;
    int saved = errno;
    pthread_mutex_lock(&mutex);
    if (mprotect((void *)start, size, PROT_READ | PROT_WRITE) == 0) {
        for (size_t i = 0; i < count; i++) PUBLISH(*patches[i].where, patches[i].value);
        mprotect((void *)start, size, PROT_READ);
    }
    pthread_mutex_unlock(&mutex);
    errno = saved;
}

bool image_write_code(void *where, const void *code, size_t size) {
    word start = (word)where & ~((word)getpagesize() - 1), length = (word)where + size - start;
    int saved = errno;
    pthread_mutex_lock(&mutex);
    bool ok = mprotect((void *)start, length, PROT_READ | PROT_WRITE | PROT_EXEC) == 0;
    if (ok) {
        memcpy(where, code, size);
        mprotect((void *)start, length, PROT_READ | PROT_EXEC);
    }
    pthread_mutex_unlock(&mutex);
    errno = saved;
    return ok;
}

#include "ort/hidden_api.h"

#include <string.h>

#include "linker/elf_image.h"
#include "linker/loader.h"
#include "linker/stubs.h"

/* One source file defines the table and the OrtApiBase, so linkers put them within this many words of each other. */
enum { NEIGHBOURHOOD = 512 };
/* GetApi checks its argument and returns the table, in far fewer bytes than this. */
enum { GET_API_BYTES = 256 };

typedef struct {
    const word *first, *end;
} words;

static bool holds(const module *m, word address, size_t size, u32 access) {
    for (const Elf64_Phdr *s = m->segments; s < m->segments + m->segment_count; s++) {
        word offset = address - m->base - s->p_vaddr;
        if (s->p_type == PT_LOAD && offset < s->p_memsz)
            return size <= s->p_memsz - offset && (s->p_flags & access) == access;
    }
    return false;
}

/* The table may have been hooked already. */
static bool is_function(const module *m, word address) {
    return is_stub(address) || (address >= m->start && address < m->end && holds(m, address, 1, PF_R | PF_X));
}

static bool is_table(const module *m, word address) {
    if (address % sizeof(word) || !holds(m, address, SHORTEST_TABLE * sizeof(word), PF_R)) return false;
    for (int slot = 0; slot < SHORTEST_TABLE; slot++)
        if (!is_function(m, ((const word *)address)[slot])) return false;
    return true;
}

/* The part of a segment that may hold constants with addresses in them: RELRO, or all variables where there is none. */
static words relocated_data(const module *m, const Elf64_Phdr *segment) {
    if (segment->p_type != PT_LOAD || (segment->p_flags & (PF_R | PF_W)) != (PF_R | PF_W)) return (words){0};
    word start = segment->p_vaddr, end = start + segment->p_filesz;
    for (const Elf64_Phdr *s = m->segments; s < m->segments + m->segment_count; s++) {
        if (s->p_type != PT_GNU_RELRO) continue;
        if (start < s->p_vaddr) start = s->p_vaddr;
        if (end > s->p_vaddr + s->p_memsz) end = s->p_vaddr + s->p_memsz;
    }
    if (start >= end) return (words){0};
    return (words){(const word *)((m->base + start + 7) & ~(word)7), (const word *)((m->base + end) & ~(word)7)};
}

static bool returns_version(const module *m, word function) {
    if (!holds(m, function, 16, PF_R | PF_X)) return false;
    const char *text = (const char *)arch_constant_returned(function);
    return holds(m, (word)text, sizeof "1.0.0", PF_R) && text[0] == '1' && text[1] == '.' && text[2] >= '1' &&
           text[2] <= '9' && memchr(text + 3, '.', 3);
}

/* Other libraries' versions look like ORT's, zlib's for one, and their neighbours must not be called. */
static bool mentions_table(const module *m, word function) {
    for (word at = function; at < function + GET_API_BYTES && holds(m, at, ADDRESS_CODE_BYTES, PF_R | PF_X); at++)
        if (is_table(m, arch_address_formed(at))) return true;
    return false;
}

static const word *next_candidate(const module *m, const word *at, const word *end) {
    for (; end - at >= 2; at++)
        if (is_function(m, at[0]) && returns_version(m, at[1]) && mentions_table(m, at[0])) return at;
    return NULL;
}

/* Reading a function makes its page resident. So only those near a long run of functions are read, and such a run is
 * found by looking at one word in each table's length. */
static bool has_candidate_near_table(const module *m, words data) {
    for (const word *at = data.first; data.end - at > 0; at += SHORTEST_TABLE) {
        const word *first = at, *end = at;
        while (end < data.end && is_function(m, *end)) end++;
        while (end > at && first > data.first && is_function(m, first[-1])) first--;
        if (end - first < SHORTEST_TABLE) continue;
        at = end;
        first = first - data.first > NEIGHBOURHOOD ? first - NEIGHBOURHOOD : data.first;
        if (next_candidate(m, first, data.end - end > NEIGHBOURHOOD ? end + NEIGHBOURHOOD : data.end)) return true;
    }
    return false;
}

/* What GetApi prints when it refuses a version. Every release has one of the two. */
static bool has_refusal_text(const module *m) {
    static const char *const texts[] = {"only API versions [1, %u] are supported in this build",
                                        "only version 1 to %u is supported in this build"};
    for (size_t i = 0; i < LENGTH(texts); i++)
        for (const Elf64_Phdr *s = m->segments; s < m->segments + m->segment_count; s++)
            if (s->p_type == PT_LOAD && (s->p_flags & (PF_R | PF_W)) == PF_R &&
                memmem((const void *)(m->base + s->p_vaddr), s->p_filesz, texts[i], strlen(texts[i])))
                return true;
    return false;
}

/* The text decides, but the search for it reads the whole library, so one of two quick signs must come first. ORT
 * deletes folders with nftw, which few programs use. That sign still shows where the table cannot be found. */
bool hidden_api_is_in(const module *m) {
    bool likely = image_imports(m, "nftw") && image_imports(m, "pthread_create");
    for (size_t i = 0; i < m->segment_count && !likely; i++)
        likely = has_candidate_near_table(m, relocated_data(m, &m->segments[i]));
    return likely && has_refusal_text(m);
}

const api_base *hidden_api_find(const module *m) {
    for (size_t i = 0; i < m->segment_count; i++) {
        words data = relocated_data(m, &m->segments[i]);
        for (const word *at = data.first; (at = next_candidate(m, at, data.end)); at++)
            if (is_table(m, (word)((const api_base *)at)->get_api(1))) return (const api_base *)at;
    }
    return NULL;
}

static int search_library(struct dl_phdr_info *info, UNUSED size_t size, void *inside_then_found) {
    word *address = inside_then_found;
    module m = {0};
    m.end = image_read(&m, info);
    if (!holds(&m, *address, 1, 0)) return 0;
    *address = (word)hidden_api_find(&m);
    return 1;
}

/* For ortprobe/system/tracer_library.py: the OrtApiBase of the library that holds `address`. Tracing need not have begun. */
EXPORT word ortprobe_find_api_base(word address) { return loader_visit(search_library, &address) ? address : 0; }

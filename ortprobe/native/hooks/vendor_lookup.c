#include "hooks/vendor_lookup.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "ledger/thread.h"
#include "linker/got_patch.h"

/* Before this version of CUDA, the functions that now end in _v2 took 32-bit addresses and sizes. */
enum { FIRST_WIDE_VERSION = 3020 };

/* What a look-up function is like. */
enum {
    TAKES_VERSION = 1,
    USED_BY_CUDART = 2,
};

/* What cudart makes for itself and may hold to the end: its context, and the code of the program's kernels. Its
 * calls cannot be told from those of the program that it is linked into. */
static const char *const cudarts_own[] = {"cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxRelease", "cuModuleLoad",
                                          "cuLibraryLoad", NULL};

/* Most of NVIDIA's libraries have cudart linked in, and keep caches. Those that define a create function are known
 * as a vendor's by that. These families have members that define none. */
static const char *const nvidia_libraries[] = {"libcudnn", "libnvinfer", "libcusparse", "libcusolver", "libcutensor",
                                               "libcupti", "libnccl",    "libnpp",      "libnvjpeg",   NULL};

static bool starts_with_any(const char *text, const char *const *prefixes) {
    while (*prefixes && strncmp(text, *prefixes, strlen(*prefixes))) prefixes++;
    return *prefixes;
}

static bool is_in_nvidia_library(word pc) {
    Dl_info found;
    if (!dladdr((void *)pc, &found) || !found.dli_fname) return false;
    const char *slash = strrchr(found.dli_fname, '/');
    return starts_with_any(slash ? slash + 1 : found.dli_fname, nvidia_libraries);
}

/* A function is asked for without its ending. All spellings that are hooked have the handle and the size in the same
 * place, so any of them will do. */
static bool find_spelling(const char *name, bool wide, char *spelling, size_t room) {
    snprintf(spelling, room, "%s", name);
    if (wide && !imports_wanted_by_dlsym(spelling)) snprintf(spelling, room, "%s_v2", name);
    return imports_wanted_by_dlsym(spelling);
}

/* Each takes the name, and where to store the function. */
static word on_lookup(frame *f, const binding *b) {
    if (!recording()) return pass_through(f, b);
    word result = call_original(f, b), *function = (word *)*argument(f, 1);
    const char *name = (const char *)*argument(f, 0);
    if ((int)result || !name || !function || !*function) return result;
    INSIDE_TRACER;
    char spelling[128];
    bool wide = !(b->data & TAKES_VERSION) || (int)*argument(f, 2) >= FIRST_WIDE_VERSION;
    if (!find_spelling(name, wide, spelling, sizeof spelling)) return result;
    if (b->data & USED_BY_CUDART && starts_with_any(name, cudarts_own)) return result;
    if (!is_in_nvidia_library(f->from.pc)) *function = imports_wrap(spelling, *function, f->from.pc);
    return result;
}

bool vendor_hook_lookups(void) {
    static const struct {
        const char *symbol;
        word traits;
    } lookups[] = {
        {"cuGetProcAddress", TAKES_VERSION | USED_BY_CUDART},
        {"cuGetProcAddress_v2", TAKES_VERSION | USED_BY_CUDART},
        {"cudaGetDriverEntryPoint", 0},
        {"cudaGetDriverEntryPoint_ptsz", 0},
        {"cudaGetDriverEntryPointByVersion", TAKES_VERSION},
        {"cudaGetDriverEntryPointByVersion_ptsz", TAKES_VERSION},
        {"hipGetProcAddress", 0},
        {"hipGetDriverEntryPoint", 0},
        {"hipGetDriverEntryPoint_spt", 0},
    };
    for (size_t i = 0; i < LENGTH(lookups); i++)
        if (!imports_add(lookups[i].symbol, FRAMED(on_lookup), lookups[i].traits, HOOK_BY_DLSYM)) return false;
    return true;
}

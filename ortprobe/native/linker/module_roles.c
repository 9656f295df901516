#include "linker/module_roles.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ledger/intern.h"
#include "linker/elf_image.h"

static u64 hash_name(const char *name) {
    u64 hash = 0;
    while (*name) hash = mix(hash, (u8)*name++);
    return hash;
}

module *module_known(const struct dl_phdr_info *info) {
    FOR_EACH_MODULE(m) {
        if (m->segments != info->dlpi_phdr || m->base != info->dlpi_addr) continue;
        if (m->name == info->dlpi_name && m->name_hash == hash_name(info->dlpi_name)) return m;
    }
    return NULL;
}

static bool is_system(const char *path) {
    static const char *const names[] = {
        "libc.so",    "libm.so",    "libdl.so",   "librt.so",    "libpthread.so", "ld-linux",    "linux-vdso",
        "libstdc++",  "libc++",     "libgcc_s",   "libjemalloc", "libtcmalloc",   "libmimalloc", "libtbbmalloc",
        "libasan.so", "liblsan.so", "libtsan.so", "libubsan.so", "libclang_rt.",  "vgpreload_",
    };
    const char *name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    for (size_t i = 0; i < LENGTH(names); i++)
        if (!strncmp(name, names[i], strlen(names[i]))) return true;
    return false;
}

static u32 role(const module *m, bool loaded_by_runtime) {
    u32 flags = m->name[0] ? 0 : MODULE_PROGRAM;
    if (is_system(m->name)) return MODULE_SYSTEM;
    if (image_defines(m, "Py_Initialize")) return flags | MODULE_INTERPRETER;
    if (image_defines(m, "ffi_call") || image_defines(m, "PyInit__cffi_backend")) return flags | MODULE_FFI;
    if (flags) return flags;
    if (image_defines(m, "RegisterCustomOps")) return MODULE_OWNED | MODULE_OPERATORS;
    if (image_defines(m, "CreateEpFactories") || image_defines(m, "GetProvider")) return MODULE_OWNED;
    if (image_imports(m, "PyModule")) return MODULE_EXTENSION;
    return loaded_by_runtime ? MODULE_OWNED : 0;
}

/* These call the API only for a program in their language, or seem to after a tail call. Their heap is full of
 * pointers that are packed or compressed, which a scan would miss. Go needs no entry: its heap is not malloc's. */
static bool serves_a_language(const module *m) {
    static const char *const signs[] = {
        "napi_create_object", /* Node, Deno, Bun */
        "JNI_CreateJavaVM",   "Java_com_sun_jna_Native_invokePointer",
        "ruby_init",          "Init_ffi_c",
        "Init_fiddle",        "PyInit__ctypes",
        "pypy_setup_home",    "coreclr_initialize",
        "mono_jit_init",      "lua_newstate",
        "zend_execute",
    };
    for (size_t i = 0; i < LENGTH(signs); i++)
        if (image_defines(m, signs[i])) return true;
    return false;
}

bool module_can_be_client(const module *m) {
    return !m->is_tracer && !(m->flags & (MODULE_SYSTEM | MODULE_INTERPRETER | MODULE_FFI | MODULE_OWNED)) &&
           !m->serves_a_language;
}

module *module_add(const struct dl_phdr_info *info, bool loaded_by_runtime) {
    module *m = modules;
    while (m < modules + module_count && m->end) m++;
    if (m == modules + MAX_MODULES) return NULL;
    module found = {.name = info->dlpi_name, .name_hash = hash_name(info->dlpi_name), .present = true};
    word end = image_read(&found, info);
    found.is_tracer = (word)module_add >= found.code_start && (word)module_add < found.code_end;
    found.flags = role(&found, loaded_by_runtime);
    found.serves_a_language = serves_a_language(&found);
    word code_end = found.code_end;
    found.code_end = 0;
    *m = found;
    PUBLISH(m->code_end, code_end);
    PUBLISH(m->end, end);
    if (m == modules + module_count) PUBLISH(module_count, module_count + 1);
    return m;
}

void module_remove(module *m) {
    PUBLISH(m->code_end, 0);
    PUBLISH(m->end, 0);
}

void module_path(const module *m, char *out, size_t room) {
    char resolved[PATH_MAX];
    const char *name = m->name[0] ? m->name : "/proc/self/exe";
    /* A relative name means nothing to the process that reads the ledger. */
    if (m->name[0] == '/' || !realpath(name, resolved)) snprintf(out, room, "%s", name);
    else snprintf(out, room, "%s", resolved);
}

void module_add_flags(module *m, u32 flags) {
    char path[PATH_MAX];
    module_path(m, path, sizeof path);
    STORE(m->flags, (m->flags | flags) & ~(flags & MODULE_OWNED ? MODULE_EXTENSION : 0u));
    if (ledger) STORE(m->id, intern_module(path, m->flags));
}

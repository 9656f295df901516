#include "library_watch.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <string.h>

#include "calls/call_context.h"
#include "hooks/shortcuts.h"
#include "ledger/os_table.h"
#include "linker/got_patch.h"
#include "linker/loader.h"
#include "linker/module_roles.h"
#include "managed/managed.h"
#include "ort/api_table.h"

typedef struct {
    u64 adds, subs;
} loader_counts;

typedef struct {
    bool may_wait;
    u64 waited_for; /* how many libraries had been added when this thread last waited for the loader */
} scan_request;

/* One scan at a time. Taken after the loader's own lock and never before it, so no dl* call is made under it
 * but dl_iterate_phdr, which also keeps libraries from being unmapped meanwhile. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static loader_counts scanned;
static bool (*begin_recording)(void);
static enum { WAITING, RECORDING, FAILED } phase;
static bool first_scan = true;
static u32 dlopen_text;
static bool skipped_one, all_loaded;
/* _dl_find_object, from glibc 2.35. */
static int (*find_object)(const void *address, void *result);

void libraries_lock(void) { pthread_mutex_lock(&mutex); }
void libraries_unlock(void) { pthread_mutex_unlock(&mutex); }
static void libraries_restart(void) { mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

/* dlopen and dlsym look at who called them, so they are entered by a jump and their return is not seen. */
static word on_dlopen(frame *f, const binding *b) {
    self.loaded = true;
    return pass_through(f, b);
}

static word on_dlsym(frame *f, const binding *b) {
    const char *name = (const char *)f->registers[1];
    if (!recording()) return pass_through(f, b);
    if (self.loaded) libraries_update();
    if ((void *)f->registers[0] == RTLD_NEXT || !imports_wanted_by_dlsym(name)) return pass_through(f, b);
    word function = call_original(f, b);
    if (!function) return pass_through(f, b);
    INSIDE_TRACER;
    return imports_wrap(name, function, f->from.pc);
}

static word on_dlclose(frame *f, const binding *b) {
    self.unloading++;
    word result = call_original(f, b);
    self.unloading--;
    if (recording()) libraries_update();
    return result;
}

static void begin_once(void) {
    if (phase != WAITING) return;
    phase = begin_recording() ? RECORDING : FAILED;
    if (phase == FAILED) return;
    dlopen_text = intern_text("dlopen");
    imports_add("dlopen", FRAMED(on_dlopen), 0, 0);
    imports_add("dlsym", FRAMED(on_dlsym), 0, HOOK_NOT_IN_ALLOCATORS);
    imports_add("dlvsym", FRAMED(on_dlsym), 0, HOOK_NOT_IN_ALLOCATORS);
    imports_add("dlclose", FRAMED(on_dlclose), 0, 0);
}

static void forget(module *m) {
    word start = m->start, end = m->end;
    module_remove(m);
    if (phase != RECORDING) return;

    system_remove(SITE_LIBRARY, start);
    stubs_forget(start, end);
    arch_forget_code(start, end);
    sites_forget_addresses();
}

static int mark_present(struct dl_phdr_info *info, UNUSED size_t size, UNUSED void *unused) {
    module *m = module_known(info);
    if (m) m->present = imports_survive(m) || info->dlpi_subs == scanned.subs;
    return 0;
}

/* A library is listed before it is relocated. */
static bool is_relocated(const struct dl_phdr_info *info) {
    word result[16];
    if (!find_object) return all_loaded || loader_relro(info) == RELRO_PROTECTED;
    for (int i = 0; i < info->dlpi_phnum; i++)
        if (info->dlpi_phdr[i].p_type == PT_LOAD)
            return !find_object((void *)(info->dlpi_addr + info->dlpi_phdr[i].p_vaddr), result);
    return true;
}

static int add_new(struct dl_phdr_info *info, UNUSED size_t size, UNUSED void *unused) {
    if (module_known(info)) return 0;
    if (!is_relocated(info)) return skipped_one = true, 0;
    module *m = module_add(info, !first_scan && working_for_runtime());
    if (m && runtimes_recognise(m)) begin_once();
    if (!m && phase == RECORDING) storage_mark(STATUS_UNHOOKED);
    return 0;
}

static void record_library(const module *m) {
    system_record record = {0};
    module_path(m, record.path, sizeof record.path);
    creation created = call_current();
    created.site = site_for(&(site_key){.kind = SITE_LIBRARY, .function = dlopen_text, .call = created.site}, NULL);
    system_add(SITE_LIBRARY, m->start, &record, created);
}

static void update(void) {
    FOR_EACH_MODULE(m) m->present = false;
    dl_iterate_phdr(mark_present, NULL);
    FOR_EACH_MODULE(m)
        if (!m->present) forget(m);
    dl_iterate_phdr(add_new, NULL);
    first_scan = false;
    if (phase != RECORDING) return;
    FOR_EACH_MODULE(m) {
        if (m->id) continue;
        module_add_flags(m, 0);
        runtimes_attach(m);
        managed_notice(m);
        if (m->flags & MODULE_OWNED && working_for_runtime()) record_library(m);
    }
    FOR_EACH_MODULE(m) {
        if (LOAD(m->has_called) && !(m->flags & MODULE_CLIENT) && module_can_be_client(m))
            module_add_flags(m, MODULE_CLIENT);
        imports_patch(m);
    }
    shortcuts_find();
}

static int read_counts(struct dl_phdr_info *info, UNUSED size_t size, void *counts) {
    *(loader_counts *)counts = (loader_counts){info->dlpi_adds, info->dlpi_subs};
    return 1;
}

/* Before glibc 2.35 only the RELRO pages tell whether a library is ready. Where they are writable it may not be, or
 * somebody may have patched it, so a thread that is free to wait does. */
static int must_wait_for(struct dl_phdr_info *info, UNUSED size_t size, void *request) {
    if (module_known(info)) return false;
    relro_state relro = loader_relro(info);
    return relro == RELRO_NONE || (relro == RELRO_WRITABLE && ((scan_request *)request)->may_wait);
}

static int update_if_settled(struct dl_phdr_info *info, UNUSED size_t size, void *request) {
    all_loaded = info->dlpi_adds == ((scan_request *)request)->waited_for;
    if (!find_object && !all_loaded && dl_iterate_phdr(must_wait_for, request)) return -1;
    skipped_one = false;
    /* An exchange, so that a caller noted meanwhile is seen by this scan or asks for another. */
    (void)__atomic_exchange_n(&modules_have_new_caller, false, __ATOMIC_ACQ_REL);
    update();
    STORE(scanned.adds, skipped_one ? 0 : info->dlpi_adds);
    STORE(scanned.subs, info->dlpi_subs);
    return 1;
}

static void scan(scan_request request) {
    self.loaded = false;
    if (!begin_recording || self.busy || (LOAD(phase) != WAITING && !LOAD(gate.open) && !storage_is_preparing()))
        return;
    INSIDE_TRACER;
    int saved = errno;
    for (int settled = 0; settled <= 0;) {
        loader_counts now;
        loader_visit(read_counts, &now);
        if (now.adds == LOAD(scanned.adds) && now.subs == LOAD(scanned.subs) && !LOAD(modules_have_new_caller)) break;
        if (settled < 0) {
            /* dladdr waits for the loader's lock, so everything that was counted above is complete afterwards. */
            dladdr(&scanned, &(Dl_info){0});
            request.waited_for = now.adds;
        }
        libraries_lock();
        settled = loader_visit(update_if_settled, &request);
        libraries_unlock();
    }
    errno = saved;
}

void libraries_update(void) { scan((scan_request){.may_wait = true}); }

/* A thread that is inside the loader may be waiting for this one. */
static void update_during_call(void) { scan((scan_request){.may_wait = false}); }

void libraries_patch_again(void) {
    STORE(scanned.adds, 0);
    libraries_update();
}

void libraries_start(bool (*begin)(void)) {
    *(void **)&find_object = dlsym(RTLD_DEFAULT, "_dl_find_object");
    if (!find_object) dlerror();
    loader_start();
    pthread_atfork(NULL, NULL, libraries_restart);
    begin_recording = begin;
    calls_update_libraries = update_during_call;
}

bool libraries_begin_now(void) {
    {
        INSIDE_TRACER;
        libraries_lock();
        begin_once();
        libraries_unlock();
    }
    libraries_patch_again();
    return phase == RECORDING;
}

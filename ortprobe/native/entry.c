/* The tracer's entry points: for Python, which loads it, and for the loader, when it is preloaded.
 * ortprobe/system/tracer_library.py declares the same functions. */
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "apply/apply.h"
#include "attach.h"
#include "calls/valgrind.h"
#include "hooks/exit_and_crash.h"
#include "hooks/malloc.h"
#include "hooks/os_resources.h"
#include "hooks/static_init.h"
#include "hooks/time_out.h"
#include "hooks/unload.h"
#include "hooks/vendor.h"
#include "ledger/heap_table.h"
#include "ledger/moments.h"
#include "library_watch.h"
#include "linker/elf_image.h"
#include "node/addon.h"
#include "ort/dispatch.h"
#include "ort/handles.h"
#include "ort/refcounts.h"
#include "ort/run_log.h"
#include "python/methods.h"
#include "python/stack.h"
#include "region.h"

static char directory[PATH_MAX];
static bool started, preloaded, ignored;

/* Only a scan is waited for, as the child keeps its results. Holding more across other fork handlers
 * could deadlock, so the child makes the other locks anew, and starts with empty tables. */
static void before_fork(void) {
    libraries_lock();
    if (recording()) STORE(ledger->forked_at, LOAD(ledger->epoch) + 1);
    self.busy += !storage_closes_at_fork();
}

static void after_fork(void) {
    self.busy -= !storage_closes_at_fork();
    libraries_unlock();
}

static void in_child(void) {
    self.busy -= !storage_closes_at_fork();
    INSIDE_TRACER;
    thread_restart();
    sampler_start(watching);
    series_restart();
    references_restart();
    stubs_restart();
    image_restart();
    if (ignored || !storage_detach()) return;
    intern_adopt();
    storage_restart();
}

static void read_pairs(void) {
    static char text[1 << 17];
    char path[PATH_MAX + 8];
    snprintf(path, sizeof path, "%s/pairs", directory);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || read(fd, text, sizeof text - 1) < 0 || !vendor_add_pairs(text)) storage_mark(STATUS_UNHOOKED);
    if (fd >= 0) close(fd);
}

static bool begin(void) {
    if (ignored || !storage_open(directory[0] ? directory : NULL)) return false;
    if (preloaded) moments_note_beginning();
    threads_start();
    valgrind_start();
    calls_start(preloaded);
    api_start();
    apply_start();
    if (run_log_wanted) run_log_hook_heap();
    else if (!apply_is_measuring()) heap_start();
    mappings_start();
    descriptors_start();
    pthreads_start();
    statics_start();
    unload_start();
    python_start();
    node_start();
    if (storage_is_file()) process_start();
    if (preloaded) read_pairs();
    pthread_atfork(before_fork, after_fork, in_child);
    return true;
}

static void start(const char *where, bool is_preloaded) {
    if (started) return;
    started = true;
    preloaded = is_preloaded;
    snprintf(directory, sizeof directory, "%s", where ? where : "");
    libraries_start(begin);
}

/* Every library calls this after it is relocated and before its constructors run, if some library defines it.
 * That makes it the one place to attach that needs no wrapper around dlopen. */
EXPORT void __gmon_start__(void) {
    const char *where = started ? NULL : getenv("ORTPROBE_WATCH");
    if (where) process_wait_at_exit(), start(where, true);
    libraries_update();
}

static __attribute__((constructor)) void on_load(void) { __gmon_start__(); }

/* `where` is the folder for a ledger file, or NULL to keep the ledger in memory. */
EXPORT void *ortprobe_attach(const char *where) {
    start(where, false);
    return libraries_begin_now() ? ledger : NULL;
}

/* A region may begin before the program has loaded ORT. */
static region *begin_region(void) {
    return preloaded && (recording() || libraries_begin_now()) ? region_begin() : NULL;
}

/* Called before the process's first API call, this leaves a ledger that was never used, which gives no result. */
static void ignore_process(void) {
    ignored = true;
    STORE(gate.open, false);
}

/* For ortprobe/include/ortprobe/ortprobe.h, which declares the same table. Programs are compiled against it, so a
 * different table needs a new name. */
EXPORT const void *ortprobe_regions_v1(void) {
    static const struct {
        region *(*begin)(void);
        int (*end)(region *, char **);
        void (*ignore_process)(void);
    } functions = {begin_region, region_end, ignore_process};
    return preloaded ? &functions : NULL;
}

static void prepare_attach(const char *where) {
    if (!started) return start(where, true);
    snprintf(directory, sizeof directory, "%s", where);
    INSIDE_TRACER;
    libraries_lock();
    read_pairs();
    libraries_unlock();
}

/* For a debugger to call in a running program. */
EXPORT int ortprobe_enter(const char *where) { return attach_start(where, started, prepare_attach); }

EXPORT size_t ortprobe_header_size(void) { return sizeof *ledger; }

EXPORT bool ortprobe_add_pairs(const char *text) {
    libraries_lock();
    self.busy++;
    bool ok = vendor_add_pairs(text);
    self.busy--;
    libraries_unlock();
    libraries_patch_again();
    return ok;
}

EXPORT void ortprobe_scan(void) { libraries_update(); }

EXPORT void ortprobe_set_place_finder(python_namer namer) {
    python_set_namer(namer);
    STORE(find_python_stack, namer ? python_named_stack : NULL);
}

EXPORT u32 ortprobe_text(const char *text) {
    INSIDE_TRACER;
    return intern_text(text);
}

EXPORT void ortprobe_hook_method(word definition) { python_hook_method(definition); }

EXPORT void ortprobe_listen_for_time_out(int stop, int show_python) { time_out_listen(stop, show_python); }

/* For callbacks in Python, which have no hook: from now on the handle is ORT's to release. */
EXPORT void ortprobe_hand_over(word handle) {
    if (recording()) handles_return(handle);
}

EXPORT void ortprobe_restart_peak(void) { moments_restart_peak(); }

EXPORT u32 ortprobe_next_epoch(void) { return ADD(ledger->epoch, 1); }

/* Brings up to date what the hooks cannot follow by themselves. */
EXPORT void ortprobe_refresh(void) {
    if (!recording()) return;
    descriptors_verify();
    INSIDE_TRACER;
    sampler_count_all();
}

/* `table` is 0 for blocks, 1 for handles, 2 for buffers, 3 for the OS table, 4 for sessions and 5 for the
 * application. Returns how many records there are. */
EXPORT size_t ortprobe_copy(int table, void *out, size_t room) {
    INSIDE_TRACER;
    if (table == 0) return blocks_copy(out, room);
    if (table == 1) return table_copy(ledger->handles, SHARDS, HANDLE, out, room);
    if (table == 2) return table_copy(ledger->buffers, SHARDS, BLOCK, out, room);
    if (table == 3) return table_copy(ledger->system, 1, SYSTEM, out, room);
    if (table == 4) return table_copy(ledger->sessions, 1, sizeof(session_record), out, room);
    return table_copy(ledger->application, SHARDS, BLOCK, out, room);
}

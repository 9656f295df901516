#include "apply/plan.h"

#include <fcntl.h>
#include <limits.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "ledger/storage.h"
#include "linker/got_patch.h"
#include "ort/originals.h"

enum { MOST_MEASURED = 64 };

/* Of one process. `idle` is a ring of its RSS in each pause between runs. */
typedef struct {
    u64 pid, sessions, loaded, peak, begun, ended, nanoseconds, pauses, idle[128];
} run_figures;

/* The file `outcome`, which ortprobe/ledger/applying.py reads. Atomic, because all processes and threads share it. */
static struct {
    u64 skipped[MAX_SETTINGS], changed[MAX_SETTINGS];
    u64 processes;
    run_figures figures[MOST_MEASURED];
} *outcome;

static bool measuring;
setting plan[MAX_SETTINGS + 1];
char plan_script[1 << 15];

/* Reads as much as fits, and ends it with a 0. The text is empty if there is no such file. */
static char *read_text(const char *directory, const char *name, char *text, size_t room) {
    KEEP_ERRNO_AND_DEFER_CANCEL;
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? 0 : read(fd, text, room - 1);
    if (fd >= 0) close(fd);
    text[length > 0 ? length : 0] = 0;
    return text;
}

static const char *field(char **line) { return *line ? strsep(line, "\t") : ""; }

static bool map_outcome(void) {
    KEEP_ERRNO_AND_DEFER_CANCEL;
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/outcome", storage_folder());
    int fd = storage_is_file() ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0) return false;
    outcome = mmap(NULL, sizeof *outcome, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    return outcome != MAP_FAILED;
}

void apply_start(void) {
    static char text[4096];
    if (!map_outcome()) return;
    char *rest = read_text(storage_folder(), "settings", text, sizeof text), *line;
    for (setting *s = plan; s < plan + MAX_SETTINGS && (line = strsep(&rest, "\n")) && *line; s++) {
        s->action = *field(&line);
        s->since = atoi(field(&line));
        s->slot = atoi(field(&line));
        s->number = (word)atoi(field(&line));
        s->key = field(&line);
        s->value = field(&line);
        measuring |= s->action == MEASURE;
    }
    read_text(storage_folder(), "settings.py", plan_script, sizeof plan_script);
    /* pybind11 2 begins a module with the first, and pybind11 3 with the second. */
    imports_add("PyModule_Create2", FRAMED(plan_on_python_module), 0, HOOK_ONLY_IN_RUNTIMES);
    imports_add("PyModuleDef_Init", FRAMED(plan_on_python_module), 0, HOOK_ONLY_IN_RUNTIMES);
}

bool apply_is_measuring(void) { return measuring; }

void plan_count(const setting *s, bool changed) { ADD((changed ? outcome->changed : outcome->skipped)[s - plan], 1); }

bool plan_set(const setting *s, int runtime, word options) {
    return originals_minor(runtime) >= s->since &&
           originals_call(runtime, s->slot, options, *s->key ? (word)s->key : s->number, (word)s->value);
}

void plan_trim(void) {
    FOR_EACH_SETTING(s)
    if (s->action == TRIM) malloc_trim(0), plan_count(s, true);
}

static u64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (u64)now.tv_sec * 1000000000 + (u64)now.tv_nsec;
}

static u64 status_bytes(const char *status, const char *name) {
    const char *found = strstr(status, name);
    return found ? 1024 * (u64)atoll(found + strlen(name)) : 0;
}

/* This process's. A forked child begins with its parent's sessions. NULL if it is not measured. */
static run_figures *own_figures(void) {
    static run_figures *latest;
    run_figures *known = LOAD(latest);
    if (!measuring || (known && known->pid == (u64)getpid())) return known;
    run_figures *own = &outcome->figures[(ADD(outcome->processes, 1) - 1) % MOST_MEASURED];
    *own = (run_figures){
        .pid = (u64)getpid(), .sessions = known ? known->sessions : 0, .loaded = known ? known->loaded : 0};
    /* Of two threads that come first at once, one leaves its figures unused. */
    return __atomic_compare_exchange_n(&latest, &known, own, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE) ? own : known;
}

/* Returns the resident bytes, and notes the most that there have been. */
static u64 look(run_figures *figures) {
    char status[4096];
    read_text("/proc/self", "status", status, sizeof status);
    u64 peak = status_bytes(status, "VmHWM:");
    if (peak > LOAD(figures->peak)) STORE(figures->peak, peak);
    return status_bytes(status, "VmRSS:");
}

u64 plan_before_run(void) {
    run_figures *figures = own_figures();
    return figures ? (ADD(figures->begun, 1), nanoseconds()) : 0;
}

void plan_after_run(u64 began) {
    plan_trim();
    run_figures *figures = own_figures();
    if (!figures) return;
    ADD(figures->nanoseconds, nanoseconds() - began);
    if (ADD(figures->ended, 1) != LOAD(figures->begun)) return;
    u64 resident = look(figures);
    STORE(figures->idle[(ADD(figures->pauses, 1) - 1) % LENGTH(figures->idle)], resident);
}

void plan_after_load(void) {
    plan_trim();
    run_figures *figures = own_figures();
    if (figures && (ADD(figures->sessions, 1) == 1 || !LOAD(figures->begun))) STORE(figures->loaded, look(figures));
}

static __attribute__((destructor)) void at_end(void) {
    if (measuring && storage_is_used()) look(own_figures());
}

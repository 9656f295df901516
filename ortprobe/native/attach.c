#include "attach.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "calls/sampler.h"
#include "ledger/reset.h"
#include "ledger/thread.h"
#include "library_watch.h"
#include "python/existing_methods.h"

enum { POLL_MICROSECONDS = 100000 };

static char folder[PATH_MAX - 64];
static void (*prepare_tracer)(const char *folder);
/* The process in which the thread is at work, or 0. A forked child has no such thread. */
static pid_t attached;

/* It keeps no descriptor between two looks, since the program may close or reuse any. */
static bool is_watched(void) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/lock", folder);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return errno == EMFILE || errno == ENFILE || errno == ENOMEM;
    bool held = flock(fd, LOCK_SH | LOCK_NB) != 0;
    close(fd);
    return held;
}

static void tell(const char *news) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, news);
    mknod(path, S_IFREG | 0600, 0);
}

/* Empties the ledger, and moves it to a file in `where`, or with NULL to private memory. */
static bool move_ledger(const char *where) {
    sampler_hold();
    reset_begin();
    bool moved = storage_move(where);
    reset_end();
    sampler_rewind();
    return moved;
}

/* Everything is hooked before the gate opens. Else a handle could be seen created, and released unseen. */
static bool hook_everything(void) {
    storage_set_preparing(true);
    prepare_tracer(folder);
    libraries_update();
    bool hooked = libraries_begin_now();
    storage_set_preparing(false);
    return hooked;
}

static void record(void) {
    INSIDE_TRACER;
    python_hook_existing_methods();
    if (move_ledger(folder)) {
        storage_set_gate(true);
        tell("entered");
        while (is_watched()) usleep(POLL_MICROSECONDS);
        storage_set_gate(false);
    }
    move_ledger(NULL);
}

static void *stay(UNUSED void *unused) {
    prctl(PR_SET_NAME, "ortprobe");
    if (is_watched() && hook_everything()) record();
    PUBLISH(attached, 0);
    tell("left");
    return NULL;
}

int attach_start(const char *where, bool started, void (*prepare)(const char *folder)) {
    if (started && !storage_is_for_attaching()) return ATTACH_TRACED_ALREADY;
    if (OBSERVE(attached) == getpid()) return ATTACH_BUSY;
    attached = getpid();
    snprintf(folder, sizeof folder, "%s", where);
    prepare_tracer = prepare;

    INSIDE_TRACER;
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    /* The new thread inherits the mask, and so never takes a signal of the program's. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread, &attributes, stay, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (error) attached = 0;
    return error ? ATTACH_NO_THREAD : ATTACH_STARTED;
}

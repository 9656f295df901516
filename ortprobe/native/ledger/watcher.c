#include "ledger/watcher.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "ledger/os_table.h"

/* The heart beats several times a second. This is for a machine that is overloaded. */
enum { PATIENCE_SECONDS = 5 };

static struct {
    u32 rings, heartbeat;
    u32 last_beat; /* the heartbeat after which some process waited in vain, so that no other has to */
} *bell;

void watcher_start(void) {
    KEEP_ERRNO_AND_DEFER_CANCEL;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/bell", storage_folder());
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0) return;
    void *page = mmap(NULL, sizeof *bell, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (page != MAP_FAILED) bell = page;
    close(fd);
}

void watcher_ring(void) {
    if (!bell) return;
    /* Atomic, because every watched process rings the same bell. */
    ADD(bell->rings, 1);
    arch_system_call(SYS_futex, (word)&bell->rings, FUTEX_WAKE, 1, 0);
}

bool watcher_is_interested(void) {
    return bell && LOAD(bell->heartbeat) != LOAD(bell->last_beat) && system_recording() && storage_is_used();
}

static time_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec;
}

bool watcher_ask(int kind) {
    if (!watcher_is_interested()) return false;
    __builtin_unwind_init(); /* puts the registers on the stack, where a scan finds them */
    u32 *request = &ledger->requests[kind], beat = LOAD(bell->heartbeat);
    PUBLISH(*request, 1);
    watcher_ring();
    for (time_t beat_at = now(); OBSERVE(*request);) {
        arch_system_call(SYS_futex, (word)request, FUTEX_WAIT, 1, (word) & (struct timespec){1, 0});
        if (LOAD(bell->heartbeat) != beat) beat = LOAD(bell->heartbeat), beat_at = now();
        else if (now() - beat_at > PATIENCE_SECONDS) STORE(bell->last_beat, beat);
        if (LOAD(bell->last_beat) != beat) continue;
        STORE(*request, 0);
        return false;
    }
    return true;
}

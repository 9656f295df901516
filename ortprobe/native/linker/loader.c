#include "linker/loader.h"

#include <pthread.h>
#include <time.h>

#include "base/base.h"

/* glibc does not reset the lock of dl_iterate_phdr in a forked child, whose next dlopen would then hang. So visits
 * share this lock and a fork takes it alone. Either side gives up after a while: through another fork handler or
 * the program's own dl_iterate_phdr, the holder may be waiting for the very thread that asks. */
static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static __thread bool held_for_fork __attribute__((tls_model("initial-exec")));

enum { PATIENCE_SECONDS = 2 };

static bool take(int (*timed_lock)(pthread_rwlock_t *, const struct timespec *)) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += PATIENCE_SECONDS;
    return timed_lock(&lock, &deadline) == 0;
}

static void before_fork(void) { held_for_fork = take(pthread_rwlock_timedwrlock); }

static void in_parent(void) {
    if (held_for_fork) pthread_rwlock_unlock(&lock);
}

static void in_child(void) { lock = (pthread_rwlock_t)PTHREAD_RWLOCK_INITIALIZER; }

void loader_start(void) { pthread_atfork(before_fork, in_parent, in_child); }

int loader_visit(int (*visit)(struct dl_phdr_info *, size_t, void *), void *context) {
    bool held = take(pthread_rwlock_timedrdlock);
    int result = dl_iterate_phdr(visit, context);
    if (held) pthread_rwlock_unlock(&lock);
    return result;
}

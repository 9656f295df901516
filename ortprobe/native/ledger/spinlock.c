#include "ledger/spinlock.h"

#include <errno.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "ledger/storage.h"

enum { SPINS = 200, YIELDS = 50 };

COLD void spin_wait(spinlock *lock) {
    int saved = errno;
    for (unsigned tries = 0; LOAD(*lock) || !spin_try(lock); tries++) {
        /* A signal handler has interrupted this very thread here, most likely to call exit(). */
        if (LOAD(*lock) == arch_thread_pointer()) {
            storage_stop(EDEADLK);
            break;
        }
        /* Yielding does not let a holder of lower priority run. The bare call is no cancellation point. */
        if (tries > SPINS + YIELDS) syscall(SYS_nanosleep, &(struct timespec){0, 50000}, NULL);
        else if (tries > SPINS) sched_yield();
    }
    errno = saved;
}

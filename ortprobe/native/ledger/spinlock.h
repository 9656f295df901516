/* A lock that is held for nanoseconds. */
#pragma once

#include <features.h>

#include "arch/arch.h"

#if __GLIBC_PREREQ(2, 32)
#include <sys/single_threaded.h>
#else
/* A build for an old glibc may run on one that has it, from 2.32. */
extern char __libc_single_threaded __attribute__((weak));
#define __libc_single_threaded (&__libc_single_threaded && __libc_single_threaded)
#endif

/* Its holder's thread pointer, or 0. */
typedef word spinlock;

void spin_wait(spinlock *lock);

INLINE bool spin_try(spinlock *lock) {
    word nobody = 0;
    /* Like malloc itself, a process that has never had a second thread does without the atomic instruction. */
    if (UNLIKELY(!__libc_single_threaded))
        return __atomic_compare_exchange_n(lock, &nobody, arch_thread_pointer(), false, __ATOMIC_ACQUIRE,
                                           __ATOMIC_RELAXED);
    if (UNLIKELY(LOAD(*lock))) return false;
    STORE(*lock, arch_thread_pointer());
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    return true;
}

INLINE void spin_lock(spinlock *lock) {
    if (UNLIKELY(!spin_try(lock))) spin_wait(lock);
}

INLINE void spin_unlock(spinlock *lock) { PUBLISH(*lock, 0); }

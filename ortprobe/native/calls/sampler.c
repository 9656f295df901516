#include "calls/sampler.h"

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "ledger/handle_table.h"
#include "ledger/heap_table.h"
#include "ledger/thread.h"

enum { STEP_DIVISOR = 48, LONGEST_STEP = 1 << 30 };

u32 sampler_due;
static bool enabled;
/* One thread takes a sample, and the others go on. */
static pthread_mutex_t mutex;
static u64 calls_so_far, next_sample;
/* The calls in an epoch. */
static u32 epoch_length;

void sampler_start(bool sampled) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    enabled = sampled;
    calls_so_far = next_sample = sampler_due = 0;
}

void sampler_hold(void) { pthread_mutex_lock(&mutex); }

void sampler_rewind(void) {
    calls_so_far = next_sample = sampler_due = 0;
    pthread_mutex_unlock(&mutex);
}

void sampler_count_all(void) {
    blocks_age_all();
    handles_count_all();
}

/* Starts a new epoch, with a sample if one is due or `wanted`. */
static void advance(u32 calls, bool wanted) {
    if ((int32_t)(calls - (u32)calls_so_far) > 0) calls_so_far += calls - (u32)calls_so_far;
    wanted |= calls_so_far >= next_sample;
    if (wanted) next_sample = calls_so_far + calls_so_far / STEP_DIVISOR + 1;
    u64 step = calls_so_far / (STEP_DIVISOR * EPOCHS_PER_SAMPLE) + 1;
    STORE(epoch_length, (u32)step);
    if (step > next_sample - calls_so_far) step = next_sample - calls_so_far;
    STORE(sampler_due, (u32)(calls_so_far + (enabled && step < LONGEST_STEP ? step : LONGEST_STEP)));
    if (!enabled || storage_is_full()) return;
    u32 epoch = ADD(ledger->epoch, 1);
    if (!wanted) return;
    sampler_count_all();
    series_sample(calls_so_far, epoch);
}

COLD void sampler_sample(u32 calls) {
    INSIDE_TRACER;
    if (!pthread_mutex_trylock(&mutex)) {
        advance(calls, false);
        pthread_mutex_unlock(&mutex);
        return;
    }
    /* The thread that takes a sample may have lost its processor. Time goes on, and one thread wins to say so. */
    u32 due = LOAD(sampler_due), next = calls + LOAD(epoch_length);
    if (enabled && (int32_t)(calls - due) >= 0 &&
        __atomic_compare_exchange_n(&sampler_due, &due, next, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        ADD(ledger->epoch, 1);
}

#if __GLIBC_PREREQ(2, 33)
static u64 freed_and_kept(void) { return mallinfo2().fordblks; }
#else
/* mallinfo wraps around at 4 GB, and a build for an old glibc may run on one that has mallinfo2. */
struct mallinfo2 {
    size_t before[8], fordblks, keepcost;
};
extern struct mallinfo2 mallinfo2(void) __attribute__((weak));

static u64 freed_and_kept(void) { return mallinfo2 ? mallinfo2().fordblks : (unsigned)mallinfo().fordblks; }
#endif

static void read_resident(ready_sample *ready) {
    char text[128] = "";
    unsigned long resident = 0, shared = 0;
    int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    if (read(fd, text, sizeof text - 1) > 0) sscanf(text, "%*u %lu %lu", &resident, &shared);
    close(fd);
    ready->shared = shared * (u64)getpagesize();
    PUBLISH(ready->resident, resident * (u64)getpagesize());
}

void sampler_note_ready(void) {
    if (!enabled || LOAD(ledger->ready.calls)) return;
    INSIDE_TRACER;
    KEEP_ERRNO_AND_DEFER_CANCEL;
    pthread_mutex_lock(&mutex);
    if (!ledger->ready.calls) {
        advance(LOAD(site_at(ledger->any_call)->ticks), true);
        STORE(ledger->ready.calls, calls_so_far);
        ledger->ready.malloc_free = freed_and_kept();
        read_resident(&ledger->ready);
    }
    pthread_mutex_unlock(&mutex);
}

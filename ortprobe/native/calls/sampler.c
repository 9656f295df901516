#include "calls/sampler.h"

#include <pthread.h>

#include "ledger/handle_table.h"
#include "ledger/heap_table.h"
#include "ledger/moments.h"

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
    moments_start(sampled);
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

/* Starts a new epoch, with a sample if one is due. */
static void advance(u32 calls) {
    if ((int32_t)(calls - (u32)calls_so_far) > 0) calls_so_far += calls - (u32)calls_so_far;
    bool wanted = calls_so_far >= next_sample;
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
        advance(calls);
        pthread_mutex_unlock(&mutex);
        return;
    }
    /* The thread that takes a sample may have lost its processor. Time goes on, and one thread wins to say so. */
    u32 due = LOAD(sampler_due), next = calls + LOAD(epoch_length);
    if (enabled && (int32_t)(calls - due) >= 0 &&
        __atomic_compare_exchange_n(&sampler_due, &due, next, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        ADD(ledger->epoch, 1);
}

#include "ledger/thread.h"

#include <pthread.h>
#include <unistd.h>

__thread thread_state self __attribute__((tls_model("initial-exec")));

__thread word arch_saved_registers[SAVED_REGISTERS] __attribute__((tls_model("initial-exec"), used));

static pthread_key_t departure;
/* A slot's scratch passes to the next thread that takes the slot. */
static thread_scratch *scratches[MAX_THREADS];

_Static_assert(sizeof(thread_scratch) <= SCRATCH_BYTES, "the watcher measures this much, to leave it out of growth");

static void depart(UNUSED void *unused) {
    thread_slot *slot = self.slot;
    self.slot = NULL;
    self.scratch = NULL;
    arch_forget_registers();
    if (slot && (LOAD(gate.open) || ledger->pid == (u32)getpid())) PUBLISH(slot->taken, 0);
}

void threads_start(void) { pthread_key_create(&departure, depart); }

void thread_enrol(void) {
    INSIDE_TRACER;
    self.enrolled = true;
    for (int i = 0; i < MAX_THREADS; i++) {
        /* The exchange settles which of two new threads gets the slot. */
        if (LOAD(ledger->threads[i].taken) || __atomic_exchange_n(&ledger->threads[i].taken, 1, __ATOMIC_ACQUIRE))
            continue;
        if (!scratches[i]) scratches[i] = storage_private(SCRATCH_BYTES);
        self.slot = &ledger->threads[i];
        self.scratch = scratches[i];
        self.slot->scratch = (word)self.scratch;
        self.slot->making = 0;
        /* The clock runs on from that of the slot's last thread, so threads that follow each other count as one. */
        self.slot->clock |= (u32)(i + 1) << TICK_BITS;
        pthread_setspecific(departure, &self);
        return;
    }
}

void thread_restart(void) {
    for (int i = 0; i < MAX_THREADS; i++) scratches[i] = NULL;
    self.slot = NULL;
    self.scratch = NULL;
    self.enrolled = false;
}

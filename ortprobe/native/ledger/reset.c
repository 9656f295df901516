#include "ledger/reset.h"

#include <unistd.h>

#include "ledger/hash_table.h"
#include "ledger/intern.h"
#include "ledger/series.h"
#include "ledger/thread.h"

static void unlock_shards(size_t count) {
    for (size_t i = 0; i < count; i++) spin_unlock(&shard_at(i)->lock);
}

/* It never waits while it holds one, so the order in which others take them does not matter. */
static void lock_shards(void) {
    for (size_t held = 0; held < ALL_SHARDS;) {
        if (spin_try(&shard_at(held)->lock)) {
            held++;
            continue;
        }
        unlock_shards(held);
        held = 0;
        usleep(1000);
    }
}

static void empty(shard *s) {
    if (s->slots) storage_unmap(s->slots, (size_t)s->pages * 4096, (u32)(s->region >> 32));
    s->slots = NULL;
    s->region = s->weight = s->capacity = s->count = s->uncounted = s->pages = 0;
    s->version++;
}

/* `tickers` stays, because each thread remembers that it has been counted. So it is with the nodes. */
static void forget_counts(site *s) {
    *s = (site){.entry = s->entry,
                .clock = s->clock,
                .origin = s->origin,
                .last_handle_site = s->last_handle_site,
                .previous = s->previous,
                .tickers = s->tickers,
                .fibers = s->fibers,
                .nodes = s->nodes,
                .node_count = s->node_count,
                .outside_nodes = s->outside_nodes};
}

void reset_begin(void) {
    lock_shards();
    intern_lock();
    for (size_t i = 0; i < ALL_SHARDS; i++) empty(shard_at(i));
    for (size_t i = 0; i < LENGTH(ledger->young); i++)
        if (ledger->young[i].record.key) ledger->young[i].record.key = 0;
    for (thread_slot *t = ledger->threads; t < ledger->threads + MAX_THREADS; t++)
        *t = (thread_slot){.taken = t->taken, .scratch = t->scratch, .clock = t->clock & ~(u32)TICK_MASK};
    for (size_t i = 0; i < MAX_RUNTIMES; i++) ledger->runtimes[i].used = 0;
    intern_visit_sites(forget_counts);
    series_restart();
    ledger->refused_runs = ledger->refused_run.call = 0;
    ledger->status &= STATUS_UNHOOKED | STATUS_SANITIZER | STATUS_NO_ARENA | STATUS_MMAP_THRESHOLD;
    ledger->unmodelled_calls = ledger->full_because = ledger->last_sample = ledger->out_of_descriptors_at = 0;
    ledger->first_run = ledger->client_blocks = 0;
    /* Growth is measured from the attach, and not from a session that is made later. */
    ledger->is_ready = true;
    ledger->beginning = ledger->moments[MOMENT_READY] = ledger->moments[MOMENT_PEAK] = (moment){0};
}

void reset_end(void) {
    intern_unlock();
    unlock_shards(ALL_SHARDS);
}

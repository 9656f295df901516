#include "ledger/tally.h"

#include "ledger/intern.h"
#include "ledger/running_node.h"
#include "ledger/thread.h"

/* Atomic, because threads run one session, and from one place, at once. */
static void add_to_runs(tally *t, int64_t bytes) {
    if (t->site) ADD(site_at(t->site)->live_bytes, (u64)bytes);
    int64_t together = t->together ? ADD(*t->together, bytes) : 0;
    if (together > t->most_together) t->most_together = together;
}

void tally_begin(tally *t) {
    t->outer = self.tally;
    self.tally = t;
    /* Atomic, because threads load at once. */
    if (t->is_load) ADD(ledger->loads, 1);
}

void tally_end(tally *t) {
    /* Fibers may end their calls in any order, and the outer tally may then be gone. */
    self.tally = self.tally == t ? t->outer : NULL;
    if (t->is_load) ADD(ledger->loads, -1u);
    else if (t->now) add_to_runs(t, -t->now);
}

static void add_in_node(tally *t, word node, int64_t bytes) {
    if (node != t->node) t->node = node, t->before_node = t->now - bytes;
    t->in_nodes += (u64)bytes;
    if (t->now - t->before_node <= t->most_in_node) return;
    t->most_in_node = t->now - t->before_node;
    t->largest_node = node;
}

void tally_add(u16 traits, int64_t bytes) {
    tally *t = self.tally;
    if (traits & TRAIT_REGION && bytes < 0) t->shrank |= traits & TRAIT_DEVICE ? SHRANK_ON_DEVICE : SHRANK_ON_HOST;
    if (traits & (TRAIT_ARENA | TRAIT_ONCE | TRAIT_CLIENT)) return;
    t->now += bytes;
    if (t->now > t->most) t->most = t->now;
    add_to_runs(t, bytes);
    if (bytes < 0) t->freed += (u64)-bytes;
    /* A node with no `trusted` is one whose kernel is being constructed. */
    else if (self.node && self.node->trusted) add_in_node(t, self.node->info, bytes);
    else if ((u64)bytes > t->largest_outside) t->largest_outside = (u64)bytes;
}

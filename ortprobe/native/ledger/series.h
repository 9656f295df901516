/* Each site's live amount, its peak, and its history: the evidence for `rising`.
 *
 * Most resources end within microseconds, and threads must not fight over a counter for those. So a resource is
 * counted only once it has lasted: at the next sample at the latest. A site that has just reached a new high counts
 * its resources at once, which makes its peak exact. */
#pragma once

#include "ledger/intern.h"

/* The epoch advances this many times from one sample to the next, to date resources more finely. */
enum { EPOCHS_PER_SAMPLE = 8 };

INLINE bool series_is_eager(u32 site, u32 epoch) { return LOAD(site_at(site)->eager_until) > epoch; }

void series_add(u32 site, u32 count, u64 bytes);
/* For a resource that was added. Notes which call frees it, and how long it has lived since `tick`. */
void series_remove(u32 site, u32 count, u64 bytes, u32 tick);

/* Logs the amounts that have changed. Callers take turns. */
void series_sample(u64 calls, u32 epoch);

/* In a forked child. */
void series_restart(void);

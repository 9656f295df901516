/* Decides when the sites' live amounts are sampled: each time that the number of calls has grown by a 48th.
 * A run of any length then has the same resolution, at a cost that grows with its logarithm. */
#pragma once

#include "ledger/storage.h"

/* Also in a forked child. Probes take samples of their own, so only a watched program is `sampled`. */
void sampler_start(bool sampled);

/* No sample is taken between these two. Afterwards the calls are counted from 0 again. */
void sampler_hold(void);
void sampler_rewind(void);

extern u32 sampler_due;
void sampler_sample(u32 calls);

/* The difference is signed because the count wraps around. */
INLINE void sampler_check(u32 calls) {
    if (UNLIKELY((int32_t)(calls - LOAD(sampler_due)) >= 0)) sampler_sample(calls);
}

/* Puts every live resource in its site's series. */
void sampler_count_all(void);

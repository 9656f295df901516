/* The tracer's side of ortprobe/ortprobe.h: what a stretch of the program leaves behind.
 *
 * A region that leaves no handle and misuses none is clean at the cost of a walk over the handles. Any other is
 * judged and worded by the watcher. */
#pragma once

#include "base/base.h"

/* As in ortprobe.h. */
enum { REGION_CLEAN, REGION_FAILED, REGION_UNCHECKED };

typedef struct region region;

/* NULL if nothing is being recorded. */
region *region_begin(void);
/* Frees the region. `*message` is NULL, or the caller's to free. */
int region_end(region *r, char **message);

/* Where libstdc++'s `operator new` and `operator delete` lead.
 *
 * They only pass on to `malloc` and `free`, through up to three imports, which are hooked too. A hook that goes there
 * directly saves more than it costs to record the block. */
#pragma once

#include "base/base.h"

/* Each is 0 until it is known, and then never changes. An operator is published after the function that it leads to. */
extern struct shortcuts {
    word plain_new, malloc;
    word plain_delete, sized_delete, aligned_delete, free;
} shortcuts;

/* After each scan of the libraries, under its lock: imports may have been bound since the last. */
void shortcuts_find(void);

/* Go calls C on another stack than the goroutine's, and its code has no .eh_frame. But it keeps frame pointers,
 * and rbp still points into the goroutine's stack. */
#pragma once

#include "linker/modules.h"

/* Whether `pc`, which has no rule for unwinding, is where C returns to Go. */
bool go_calls_c_at(const module *m, word pc);

/* Carries on arch_unwind() from such a `pc`, the last of `depth`. Returns the new depth. */
int go_unwind(word frame_pointer, word *pcs, word *places, int depth, int room);

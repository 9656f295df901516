/* The bytes in use inside each session's CPU arena, which no heap hook can see. Needs API version 23. */
#pragma once

#include "calls/call_context.h"

/* Only a session that has run is measured: one that is not ready has no allocator to ask. */
void arena_after_first_run(call *c, word session, int runtime);
void arena_before_run(call *c, word session, int runtime);
/* Before the session is released. */
void arena_forget(word session);
/* Measures every session that has run. */
void arena_measure_all(void);

/* In a forked child. */
void arena_restart(void);

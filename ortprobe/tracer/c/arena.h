/* The bytes in use inside each session's CPU arena, which no heap hook can see. Needs API version 23. */
#pragma once

#include "calls.h"

void arena_note_run(call *c, word session, int runtime, bool has_run);
/* Before the session is released. */
void arena_forget(word session);
/* Measures every session that has run. */
void arena_measure_all(void);

void arena_lock(void);
void arena_unlock(void);

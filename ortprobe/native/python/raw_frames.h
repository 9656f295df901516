/* Reads a thread's own Python frames from inside malloc.
 *
 * The stable ABI cannot be used there: it allocates, may collect garbage, and wants the GIL. So this reads the
 * interpreter's private structs. It knows no version: it finds each member by comparing with what the stable ABI says,
 * and gives no frames unless the two then agree on a whole stack. A thread's frames stand still while it is in native
 * code, and keep their code alive. */
#pragma once

#include "python/interpreter.h"

/* With the GIL, where Python may run. Does nothing once it has succeeded. */
void raw_frames_learn(void);

/* The innermost frame, and a frame's caller. 0 if there is none. */
word raw_frame_current(void);
word raw_frame_caller(word frame);

/* Differs between two places in the code. */
u64 raw_frame_hash(word frame);
int raw_frame_line(word frame);
void raw_frame_names(word frame, char *file, char *function, size_t room);

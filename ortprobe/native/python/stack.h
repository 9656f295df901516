/* The Python lines that make an API call, or take memory. The GIL is taken where it is needed. */
#pragma once

#include "base/base.h"

/* In a program that has not imported ortprobe: a text, in the form that ortprobe/ledger/python_frames.py writes too;
 * or 0. */
u32 python_stack(void);

/* The same from inside malloc, with fewer frames: see hooks/application.h. It does not take the GIL. */
u32 python_allocating_stack(void);

/* In one that has, python_frames.py decides which frames are the user's. It returns the place, below the number of
 * frames that it looked at in the upper half. */
typedef u64 (*python_namer)(void);
void python_set_namer(python_namer namer);
/* The namer's place. It is asked only about stacks that have not been seen before. */
u32 python_named_stack(void);

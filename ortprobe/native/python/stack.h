/* The Python lines that make an API call, in a program that has not imported ortprobe. */
#pragma once

#include "base/base.h"

/* A text, in the form that ortprobe/tracer/python_frames.py writes too; or 0. It takes the GIL if it has to. */
u32 python_stack(void);

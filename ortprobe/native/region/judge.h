/* Puts a question to the command that `ortprobe watch` has named in its folder: ortprobe/measure/region.py. */
#pragma once

#include "base/base.h"

/* Runs it with `question` as its input. Returns its output, which is the caller's to free; or NULL. */
char *judge_ask(const char *question, size_t length);

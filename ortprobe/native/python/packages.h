/* Tells installed packages from the user's own code, as is_installed() in ortprobe/report/frames.py does. */
#pragma once

#include "base/base.h"

enum { LONGEST_NAME = 512 };

/* Whether a Python file is in the standard library or in an installed package. It is safe inside malloc. */
bool python_is_installed(const char *file);

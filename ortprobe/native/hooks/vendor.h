/* Create/destroy pairs outside ORT's tables: cuBLAS, cuDNN, TensorRT, and users' own. */
#pragma once

#include "base/base.h"

/* `text` is what ortprobe/tracer/pairs.py writes, one function a line. Call under libraries_lock(), then scan again. */
bool vendor_add_pairs(const char *text);

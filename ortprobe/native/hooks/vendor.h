/* Create/destroy pairs outside ORT's tables: CUDA, cuBLAS, cuDNN, TensorRT, and users' own. */
#pragma once

#include "base/base.h"

/* `text` is what ortprobe/ledger/vendor_pairs.py writes, one function a line. Call under libraries_lock(), then scan
 * again. A create function keeps its first meaning; a destroy function may serve several resources. */
bool vendor_add_pairs(const char *text);

/* cuGetProcAddress and its kin, which hand out the CUDA driver's functions as dlsym does.
 *
 * A statically linked cudart gets every driver function this way, so its cudaMalloc is seen as cuMemAlloc. */
#pragma once

#include "base/base.h"

/* Under libraries_lock(). May be called again. */
bool vendor_hook_lookups(void);

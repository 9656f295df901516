/* The byte counts of CUDA's arrays and pitched blocks, which no one argument holds.
 *
 * An array's is that of its elements, without the driver's padding or the smaller levels of a mipmap. It is 0 for a
 * compressed or planar format, and for an array that is made without memory. */
#pragma once

#include "arch/arch.h"

/* Reads the arguments of a call that has succeeded. */
typedef u64 (*size_formula)(frame *f);

/* `number` counts SIZE_FORMULAS in ortprobe/contract/pairs.py from 1. NULL for any other. */
size_formula vendor_size_formula(int number);

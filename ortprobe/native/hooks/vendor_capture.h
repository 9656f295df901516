/* Capturing a stream into a graph that exists already.
 *
 * cudaStreamEndCapture then hands that same graph back. It is no new one, and may be the body of a conditional
 * node, which the program must not destroy. */
#pragma once

#include "base/base.h"

/* Under libraries_lock(). May be called again. */
bool vendor_hook_captures(void);

/* Whether a create function's result is such a graph. True once for each capture. */
bool capture_hands_back(word handle);

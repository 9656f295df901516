/* Reads a node's name and operator from ORT's private objects, for which old builds have no API.
 *
 * Nothing here is taken on trust: the objects must agree with each other, or there is no answer. */
#pragma once

#include "base/base.h"

typedef struct {
    const char *start;
    u32 length;
} node_text;

typedef struct {
    node_text name, op_type;
    u64 hash;
} node_names;

/* `info` is an OpKernelInfo. Unless it is `trusted`, Linux is asked whether each address can be read. */
bool node_read(word info, bool trusted, node_names *names);

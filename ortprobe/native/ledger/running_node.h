/* The graph node that a thread is working on. calls/nodes.h enters and reads it. */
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

/* Lives on the stack of the hook that entered the node. */
typedef struct running_node {
    struct running_node *outer;
    word info;     /* ORT's OpKernelInfo */
    word *trusted; /* set once the layout has been confirmed for this kernel class; may be NULL */
    enum { NODE_UNREAD, NODE_READ, NODE_UNREADABLE } state;
    node_names names;
} running_node;

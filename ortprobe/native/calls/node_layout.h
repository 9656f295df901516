/* Reads a node's name and operator from ORT's private objects, for which old builds have no API.
 *
 * Nothing here is taken on trust: the objects must agree with each other, or there is no answer. */
#pragma once

#include "ledger/running_node.h"

/* `info` is an OpKernelInfo. Unless it is `trusted`, Linux is asked whether each address can be read. */
bool node_read(word info, bool trusted, node_names *names);

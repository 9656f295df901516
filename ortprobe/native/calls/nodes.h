/* The graph node that a thread is working on, and the nodes in which each site has been used.
 *
 * A node is no part of a site's identity, so a kernel that many nodes share still has one site. Entering a node only
 * notes a pointer. Its name is read when something is made in it. */
#pragma once

#include "calls/node_layout.h"
#include "ledger/intern.h"
#include "ledger/thread.h"

/* Declare the node with ON_LEAVING(node_leave). */
INLINE void node_enter(running_node *n, word info, word *trusted) {
    n->outer = self.node;
    n->info = info;
    n->trusted = trusted;
    n->state = NODE_UNREAD;
    /* A signal handler reads the node. */
    __atomic_signal_fence(__ATOMIC_RELEASE);
    self.node = n;
}

INLINE void node_leave(const running_node *n) { self.node = n->outer; }

/* Fills in its `names`, if they can be read. */
bool nodes_read_names(running_node *n);

/* Whether no further use can change what is known of the site's nodes. */
INLINE bool nodes_are_settled(u32 id) {
    return !id || LOAD(site_at(id)->outside_nodes) || LOAD(site_at(id)->node_count) >= MOST_NODES;
}

/* Notes that the site, which may be 0, is being used in the thread's node, or outside all nodes. Returns the site. */
u32 nodes_note(u32 site);

/* A new entry for the node with this OpKernelInfo, or 0. */
u32 nodes_record(word info);
/* For signal handlers: the same for the thread's node. */
INLINE u32 nodes_record_current(void) { return self.node ? nodes_record(self.node->info) : 0; }

#include "calls/nodes.h"

static node_use *use_at(u32 id) { return (node_use *)((log_entry *)entry_at(id) + 1); }

static u32 text_of(node_text text) { return intern_entry(ENTRY_TEXT, 0, text.start, text.length, NULL, NULL); }

static COLD u32 new_use(const node_names *names) {
    INSIDE_TRACER;
    node_use use = {names->hash, text_of(names->name), text_of(names->op_type), 0, LOAD(ledger->epoch)};
    return use.name && use.op_type ? intern_append(ENTRY_NODE, &use, sizeof use) : 0;
}

bool nodes_read_names(running_node *n) {
    if (n->state != NODE_UNREAD) return n->state == NODE_READ;
    bool trusted = n->trusted && LOAD(*n->trusted), found = node_read(n->info, trusted, &n->names);
    if (found && !trusted && n->trusted) STORE(*n->trusted, true);
    n->state = found ? NODE_READ : NODE_UNREADABLE;
    return found;
}

/* False if the ledger is full. */
static bool add(site *s, const node_names *names) {
    u32 newest = OBSERVE(s->nodes), epoch = LOAD(ledger->epoch);
    for (u32 id = newest; id; id = use_at(id)->previous) {
        if (use_at(id)->hash != names->hash) continue;
        if (LOAD(use_at(id)->epoch) != epoch) STORE(use_at(id)->epoch, epoch);
        return true;
    }
    u32 id = new_use(names);
    if (!id) return false;
    use_at(id)->previous = newest;
    /* An exchange, because threads add to the list without a lock. The one that loses looks again. */
    if (!__atomic_compare_exchange_n(&s->nodes, &newest, id, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED))
        return add(s, names);
    ADD(s->node_count, 1);
    return true;
}

u32 nodes_note(u32 id) {
    site *s = site_at(id);
    if (!id || LOAD(s->outside_nodes) || (self.node && nodes_are_settled(id))) return id;
    if (!self.node || !nodes_read_names(self.node) || !add(s, &self.node->names)) STORE(s->outside_nodes, true);
    return id;
}

u32 nodes_record(word info) {
    node_names names;
    /* After a crash, no pointer is to be trusted. */
    return info && node_read(info, false, &names) ? new_use(&names) : 0;
}

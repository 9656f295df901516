#include "ort/release_order.h"

#include "ledger/handle_table.h"
#include "ort/rules.h"

/* Two kinds of record share the table. A link is keyed by the dependent's serial and a number, and holds the
 * needed handle's serial. A need is keyed by that serial, and outlives the handle while links point at it. */
typedef struct {
    u64 key;
    u32 serial;   /* of a link */
    u32 links;    /* of a need */
    u32 ended_by; /* of a need */
    u8 type;
    bool ended;
} link_record;

#define LINK sizeof(link_record)

static u64 link_key(u32 serial, u8 number) { return (u64)serial << 16 | number; }
static u64 need_key(u32 serial) { return (u64)serial << 16 | 0xffff; }

static shard *lock(u64 key) {
    shard *s = shard_for(ledger->links, key);
    spin_lock(&s->lock);
    return s;
}

static link_record get(u64 key, bool erase) {
    shard *s = lock(key);
    link_record *found = table_find(s, LINK, key), record = found ? *found : (link_record){0};
    if (found && erase) table_remove(s, LINK, found);
    spin_unlock(&s->lock);
    return record;
}

static void count_links(u32 serial, u8 type, int change) {
    u64 key = need_key(serial);
    shard *s = lock(key);
    link_record *need = table_prepare(s, LINK, key);
    if (need && !need->key && change > 0) {
        *need = (link_record){.type = type};
        table_commit(s, need, key);
    }
    if (need && need->key && !(need->links += (u32)change)) table_remove(s, LINK, need);
    spin_unlock(&s->lock);
}

static const lifetime *lifetime_of(u8 dependent, u8 needed) {
    for (const lifetime *l = lifetimes; l->dependent; l++)
        if (l->dependent == dependent && l->needed == needed) return l;
    return NULL;
}

static void attach(word dependent, u32 needed_serial, u8 needed_type) {
    handle_record *found = handles_lock(dependent);
    bool fits =
        found && found->state == HANDLE_LIVE && found->needs < UINT8_MAX && lifetime_of(found->type, needed_type);
    u64 key = fits ? link_key(handles_serial(found), found->needs++) : 0;
    handles_unlock(dependent, fits);
    if (!fits) return;
    count_links(needed_serial, needed_type, 1);
    shard *s = lock(key);
    link_record *link = table_prepare(s, LINK, key);
    if (link) {
        link->serial = needed_serial;
        table_commit(s, link, key);
    }
    spin_unlock(&s->lock);
}

void order_link(word dependent, word needed) {
    handle_record *found = handles_lock(needed);
    bool watched = handle_is_held(found) && found->flags & HANDLE_BACKED;
    u32 serial = watched ? handles_serial(found) : 0;
    u8 type = watched ? found->type : 0;
    if (watched) found->flags |= HANDLE_NEEDED;
    handles_unlock(needed, false);
    if (watched) attach(dependent, serial, type);
}

static void report(call *c, const link_record *need, bool harmless) {
    site_misuse(SITE_RELEASE_ORDER, need->type, 0, need->ended_by, call_site(c), harmless ? TRAIT_HARMLESS : 0);
}

static handle_record held(word address) {
    handle_record *found = handles_lock(address), record = handle_is_held(found) ? *found : (handle_record){0};
    handles_unlock(address, false);
    return record;
}

void order_check_options(call *c, word options) {
    handle_record from = held(options);
    for (u8 i = 0; i < from.needs; i++) {
        link_record need = get(need_key(get(link_key(from.serial, i), false).serial), false);
        if (need.ended) report(c, &need, false);
    }
}

void order_inherit(word heir, word options) {
    handle_record from = held(options), *found = handles_lock(heir);
    bool is_copy = found && found->type == from.type;
    if (found) found->traits = from.traits;
    handles_unlock(heir, true);
    for (u8 i = 0; i < from.needs; i++) {
        u32 serial = get(link_key(from.serial, i), false).serial;
        link_record need = get(need_key(serial), false);
        if (need.links && (is_copy || !need.ended)) attach(heir, serial, need.type);
    }
}

void order_check(call *c, const handle_record *dependent, bool releasing) {
    for (u8 i = 0; i < dependent->needs; i++) {
        u64 key = link_key(dependent->serial, i);
        u32 serial = get(key, false).serial;
        link_record need = get(need_key(serial), false);
        const lifetime *rule = need.ended ? lifetime_of(dependent->type, need.type) : NULL;
        u8 outcome = !rule ? ORDER_FINE : releasing ? rule->on_release : rule->on_use;
        /* Dropping the link makes it one report for each dependent, however often that is used. */
        if (outcome == ORDER_FINE || !get(key, true).serial) continue;
        report(c, &need, outcome == ORDER_HARMLESS);
        count_links(serial, 0, -1);
    }
}

void order_drop(const handle_record *dependent) {
    for (u8 i = 0; i < dependent->needs; i++) {
        u32 serial = get(link_key(dependent->serial, i), true).serial;
        if (serial) count_links(serial, 0, -1);
    }
}

void order_break(u32 needed_serial, u32 by) {
    shard *s = lock(need_key(needed_serial));
    link_record *need = table_find(s, LINK, need_key(needed_serial));
    if (need) {
        need->ended = true;
        need->ended_by = by;
    }
    spin_unlock(&s->lock);
}

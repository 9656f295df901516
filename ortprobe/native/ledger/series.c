#include "ledger/series.h"

#include "ledger/spinlock.h"
#include "ledger/thread.h"

enum { LIST_END = 1, ROWS = 128 };
/* Samples for which a site stays eager. More than one, so that what grows slowly is not dropped between two steps. */
enum { EAGER_SAMPLES = 4 };

/* Atomic, because sites join this list under their own locks. */
static u32 changed = LIST_END;

void series_restart(void) { changed = LIST_END; }

static void list_as_changed(u32 id, site *s) {
    if (s->next_changed) return;
    s->next_changed = LOAD(changed);
    while (!__atomic_compare_exchange_n(&changed, &s->next_changed, id, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED))
        continue;
}

void series_add(u32 id, u32 count, u64 bytes) {
    site *s = site_at(id);
    spin_lock(&s->lock);
    s->live_count += count;
    s->live_bytes += bytes;
    if (s->live_count > s->peak_count) s->peak_count = s->live_count;
    if (s->live_bytes > s->peak_bytes) s->peak_bytes = s->live_bytes;
    list_as_changed(id, s);
    spin_unlock(&s->lock);
}

/* Boyer and Moore's majority vote. */
static void vote(site *s, u32 handle_site) {
    if (!s->votes) s->freed_with = handle_site;
    s->votes += s->freed_with == handle_site ? 1 : -1u;
}

void series_remove(u32 id, u32 count, u64 bytes, u32 tick) {
    site *s = site_at(id);
    u32 function = self.slot ? self.slot->function : 0;
    u32 life = ((thread_clock(tick) - tick) & TICK_MASK) + 1;
    bool exiting = LOAD(ledger->status) & STATUS_EXITING;
    spin_lock(&s->lock);
    s->live_count -= count;
    s->live_bytes -= bytes;
    s->freed++;
    s->collected += self.collecting;
    s->freed_by = exiting ? FREED_AT_EXIT : function;
    /* A handle that ends with the process keeps its record, and is judged as a live one. */
    if (life > s->longest_life && !(exiting && key_of(id)->kind == SITE_HANDLE)) s->longest_life = life;
    if (function && self.releasing) vote(s, self.releasing);
    list_as_changed(id, s);
    spin_unlock(&s->lock);
}

/* Takes the site off the list, and returns the next. `row->site` stays 0 if the amount is as last time. */
static u32 read_site(u32 id, u32 epoch, sample_row *row) {
    site *s = site_at(id);
    spin_lock(&s->lock);
    u32 next = s->next_changed;
    s->next_changed = 0;
    bool differs =
        s->live_count != s->sampled_count || s->live_bytes != s->sampled_bytes || s->longest_life != s->sampled_life;
    *row = (sample_row){differs ? id : 0, s->sampled_count = s->live_count, s->sampled_bytes = s->live_bytes,
                        s->sampled_life = s->longest_life, 0};
    if (s->live_count + s->live_bytes > s->highest_sample) {
        if (s->highest_sample) STORE(s->eager_until, epoch + EAGER_SAMPLES * EPOCHS_PER_SAMPLE);
        s->highest_sample = s->live_count + s->live_bytes;
    }
    spin_unlock(&s->lock);
    return next;
}

void series_sample(u64 calls, u32 epoch) {
    struct {
        sample_head head;
        sample_row rows[ROWS];
    } part;
    u32 id = __atomic_exchange_n(&changed, LIST_END, __ATOMIC_ACQUIRE);
    do {
        u32 count = 0;
        while (id != LIST_END && count < ROWS) {
            id = read_site(id, epoch, &part.rows[count]);
            count += part.rows[count].site != 0;
        }
        part.head = (sample_head){calls, ledger->last_sample, epoch};
        u32 entry = intern_append(ENTRY_SAMPLE, &part, (u32)(sizeof part.head + count * sizeof(sample_row)));
        if (entry) PUBLISH(ledger->last_sample, entry);
    } while (id != LIST_END);
}

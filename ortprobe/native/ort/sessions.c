#include "ort/sessions.h"

#include <stdio.h>
#include <sys/stat.h>

#include "calls/nodes.h"
#include "hooks/application.h"
#include "ledger/handle_table.h"
#include "ledger/heap_table.h"
#include "ledger/moments.h"

#define SESSION sizeof(session_record)

/* Amounts are compared in this unit, and less is not worth a closer look. */
enum { MEGABYTE = 1 << 20 };

/* The runs in progress and their bytes, by a hash of the session's address. Atomic, because its threads meet here. */
static struct overlap {
    u32 runs;
    int64_t bytes;
} overlaps[4096];
/* A bit for each hash of a session and its shapes. The count is within 1% up to 20,000 shapes, and low after that. */
static u64 shapes_seen[1 << 14];

/* Locks the table. NULL if the ledger is full; unlock() must follow either way. */
static session_record *lock(u32 key) {
    shard *s = ledger->sessions;
    spin_lock(&s->lock);
    session_record *record = key ? table_prepare(s, SESSION, key) : NULL;
    if (record) table_commit(s, record, key);
    return record;
}

static void unlock(void) { spin_unlock(&ledger->sessions->lock); }

static u32 key_for(const handle_record *session) {
    return site_at(key_of(session->site)->call)->origin | (u32)session->model_number << MODEL_SHIFT;
}

/* The key of a live session's record, or 0. */
static u32 key_at(word session) {
    const handle_record *found = handles_lock(session);
    u32 key = handle_is_held(found) && found->model_number ? key_for(found) : 0;
    handles_unlock(session, false);
    return key;
}

/* The key for a session that was made unseen, or 0 if the ledger is full. Those that find no place share the last. */
static u32 key_of_earlier(word session) {
    enum { LAST = UINT32_MAX >> MODEL_SHIFT, TRIES = 8 };
    for (u32 tried = 0;; tried++) {
        u32 number = tried == TRIES ? LAST : 1 + (u32)((mix(0, session) + tried) % (LAST - 1));
        session_record *record = lock(number << MODEL_SHIFT);
        if (!record) return unlock(), 0;
        if (!record->identity) record->identity = session;
        bool is_home = record->identity == session || number == LAST;
        if (is_home) record->several_models |= record->identity != session;
        unlock();
        if (is_home) return number << MODEL_SHIFT;
    }
}

/* The site of the block in which the caller has a model, or 0. */
static u32 site_of_bytes(word start, u64 length) {
    if (!watching || length < MEGABYTE) return 0;
    u32 site = application_site_around(start, length);
    word block = site ? 0 : heap_block_around(start);
    block_record record;
    return block && blocks_peek(block, &record) ? block_site(record.packed) : site;
}

static u64 file_size(const char *path) {
    KEEP_ERRNO_AND_DEFER_CANCEL;
    struct stat status;
    return stat(path, &status) ? 0 : (u64)status.st_size;
}

/* Counts one more session of this model from this stack, and returns the model's number there. */
static u8 count_session(u32 origin, u64 identity, const char *path, u64 size, u32 bytes_site) {
    for (u8 number = 1;; number++) {
        session_record *record = lock(origin | (u32)number << MODEL_SHIFT);
        if (!record) return unlock(), 0;
        bool is_new = !record->made, is_home = is_new || record->identity == identity || number == MOST_MODELS;
        if (is_new) record->identity = identity, record->model_size = size;
        if (is_home) {
            record->several_models |= record->identity != identity;
            record->bytes_site = bytes_site;
            record->made++;
            if (++record->alive > record->most_alive) record->most_alive = record->alive;
        }
        unlock();
        if (is_new && path) {
            u32 text = intern_text(path);
            if ((record = lock(origin | (u32)number << MODEL_SHIFT))) record->path = text;
            unlock();
        }
        if (is_home) return number;
    }
}

void sessions_note_model(call *c, word session, const char *path, const void *bytes, u64 length) {
    if (!call_site(c)) return;
    INSIDE_TRACER;
    u64 hash = mix(0, length), size = path ? file_size(path) : length;
    for (const char *letter = path; letter && *letter; letter++) hash = mix(hash, (u8)*letter);
    u8 number = count_session(site_at(c->site)->origin, mix(hash, size), path, size, site_of_bytes((word)bytes, length));
    handle_record *found = handles_lock(session);
    if (found) found->model = (u16)hash, found->model_number = number;
    handles_unlock(session, false);
}

void sessions_note_end(const handle_record *session) {
    /* Its memory goes only after this. A peak that was first seen then would have an arena and no session. */
    moments_look_for_peak(0, 0);
    session_record *record = lock(key_for(session));
    if (record && record->alive) record->alive--;
    unlock();
}

void sessions_begin_load(session_work *work) {
    *work = (session_work){.has_begun = true, .tally.is_load = true};
    tally_begin(&work->tally);
}

void sessions_end_load(session_work *work, word session) {
    sessions_end(work);
    const tally *t = &work->tally;
    u32 key = key_at(session);
    session_record *record = lock(key);
    bool is_first = record && record->made == 1;
    /* Each further session leaves holes between its weights too. Once one has been released, its space is among them. */
    bool is_adding = record && record->made == record->alive;
    if (record) {
        record->taken += (u64)t->now;
        record->pools += t->pools > 0 ? (u64)t->pools : 0;
        record->threads += t->threads;
    }
    if (is_first) {
        record->mapped += t->mapped;
        record->freed += t->freed;
        record->folded += t->in_nodes;
        if (t->most_in_node) record->largest_folded = (u64)t->most_in_node;
    }
    unlock();
    if (!is_adding || t->freed < MEGABYTE / 4) return;
    u64 left_free = moments_malloc_free();
    if ((record = lock(key))) record->left_free = left_free;
    unlock();
}

void sessions_begin_run(session_work *work, call *c, word session) {
    /* A forked worker finds its session ready. */
    moments_note_ready();
    if (UNLIKELY(!LOAD(ledger->first_run))) STORE(ledger->first_run, LOAD(ledger->epoch) + 1);
    u32 key = key_at(session);
    if (key) c->subject = key;
    else if (!c->subject) c->subject = key_of_earlier(session);
    struct overlap *overlap = &overlaps[mix(ledger->pid, session) % LENGTH(overlaps)];
    *work = (session_work){true, {.site = call_site(c), .together = &overlap->bytes}, overlap, ADD(overlap->runs, 1)};
    tally_begin(&work->tally);
}

void sessions_end(session_work *work) {
    if (!work->has_begun) return;
    work->has_begun = false;
    tally_end(&work->tally);
    if (work->overlap) ADD(work->overlap->runs, -1u);
}

static void spell(run_inputs *inputs, const char *name, const int64_t *dimensions, size_t rank) {
    char line[sizeof inputs->text];
    size_t length = 0;
    for (size_t i = 0; i < rank && length < sizeof line; i++)
        length += (size_t)snprintf(line + length, sizeof line - length, "%lld ", (long long)dimensions[i]);
    if (length < sizeof line) length += (size_t)snprintf(line + length, sizeof line - length, "\t%s\n", name);
    if (inputs->length + length >= sizeof inputs->text) return;
    memcpy(inputs->text + inputs->length, line, length);
    inputs->length += length;
}

void sessions_add_input(run_inputs *inputs, const char *name, const int64_t *dimensions, size_t rank) {
    u64 elements = 1;
    for (size_t i = 0; i < rank; i++) {
        elements *= (u64)dimensions[i];
        inputs->hash = mix(inputs->hash + i + 1, (u64)dimensions[i]);
    }
    inputs->elements += elements;
    if (inputs->spelled) spell(inputs, name, dimensions, rank);
}

static bool is_new_shape(u64 hash) {
    u64 *bits = &shapes_seen[hash / 64 % LENGTH(shapes_seen)], bit = (u64)1 << hash % 64;
    bool is_new = !(*bits & bit);
    if (is_new) *bits |= bit;
    return is_new;
}

static void raise_to(u64 *highest, u64 value) {
    if (value > *highest) *highest = value;
}

/* The run that needs most is the largest. Among small ones it is that with the most elements. */
static bool is_largest(const session_record *record, u64 need, u64 elements) {
    u64 megabytes = need / MEGABYTE, so_far = record->largest_need / MEGABYTE;
    return !record->largest_run || megabytes > so_far || (megabytes == so_far && elements > record->largest_elements);
}

void sessions_note_run(call *c, const session_work *work, void (*describe)(run_inputs *, void *), void *context) {
    const tally *t = &work->tally;
    u32 key = c->subject;
    run_inputs inputs = {.hash = mix(ledger->pid, key)};
    describe(&inputs, context);
    u32 now = LOAD(work->overlap->runs), most = now > work->most_runs ? now : work->most_runs;
    u64 need = (u64)t->most, elements = inputs.elements, in_node = (u64)t->most_in_node;
    session_record *record = lock(key);
    bool largest = record && is_largest(record, need, elements);
    /* By a margin, since each takes room in the log. */
    bool has_largest_node = record && in_node > record->node_bytes + record->node_bytes / 16 + MEGABYTE;
    if (record) {
        record->runs++;
        record->needs[63 - __builtin_clzll((need & BLOCK_LARGEST) | 1)]++;
        record->distinct_shapes += is_new_shape(inputs.hash);
        record->shrank |= t->shrank;
        if (most > record->most_runs) record->most_runs = most;
        raise_to(&record->together, (u64)t->most_together);
        raise_to(&record->pattern, t->largest_outside);
    }
    unlock();
    if (!largest && !has_largest_node) return;
    u32 node = has_largest_node ? nodes_record(t->largest_node) : 0;
    inputs = (run_inputs){.spelled = true};
    if (largest) describe(&inputs, context);
    record = lock(key);
    if (record && node && in_node > record->node_bytes)
        record->node = node, record->node_bytes = in_node, record->node_need = need;
    if (record && largest && is_largest(record, need, elements)) {
        record->largest_need = need;
        record->largest_elements = elements;
        record->largest_run = t->site;
        memcpy(record->largest_input, inputs.text, sizeof inputs.text);
    }
    unlock();
}

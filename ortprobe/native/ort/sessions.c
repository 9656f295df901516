#include "ort/sessions.h"

#include <stdio.h>

#include "ledger/handle_table.h"
#include "ort/runs.h"

#define SESSION sizeof(session_record)

/* Runs in progress, by a hash of the session's address. Atomic, because its threads meet here. */
static u32 overlapping[4096];
/* A bit for each hash of a session and its shapes. The count is within 1% up to 20,000 shapes, and low after that. */
static u64 shapes_seen[1 << 14];

/* Locks the table. NULL if the ledger is full; unlock() must follow either way. */
static session_record *lock(u32 origin) {
    shard *s = ledger->sessions;
    spin_lock(&s->lock);
    session_record *record = origin ? table_prepare(s, SESSION, origin) : NULL;
    if (record) table_commit(s, record, origin);
    return record;
}

static void unlock(void) { spin_unlock(&ledger->sessions->lock); }

static void note_in_handle(word session, const char *path, u64 length) {
    u64 hash = mix(0, length);
    while (path && *path) hash = mix(hash, (u8)*path++);
    handle_record *found = handles_lock(session);
    if (found) found->model = (u16)hash;
    handles_unlock(session, false);
}

void sessions_note_model(call *c, word session, const char *path, u64 length) {
    note_in_handle(session, path, length);
    runs_note_model(session, path);
    const char *name = !path ? "" : strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    session_record *record = lock(call_site(c) ? site_at(c->site)->origin : 0);
    if (record && !record->model[0]) strncpy(record->model, name, sizeof record->model - 1);
    else if (record && strncmp(record->model, name, sizeof record->model - 1)) record->several_models = 1;
    unlock();
}

void sessions_begin_run(session_run *run, word session) {
    /* A forked worker finds its session ready. */
    sampler_note_ready();
    if (UNLIKELY(!LOAD(ledger->first_run))) STORE(ledger->first_run, LOAD(ledger->epoch) + 1);
    run->overlapping = &overlapping[mix(ledger->pid, session) % LENGTH(overlapping)];
    run->most = ADD(*run->overlapping, 1);
    run->earlier_growth = self.arena_growth;
}

void sessions_end_run(session_run *run) {
    if (run->overlapping) ADD(*run->overlapping, -1u);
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

void sessions_note_run(call *c, const session_run *run, void (*describe)(run_inputs *, void *), void *context) {
    u32 origin = c->subject ? c->subject : ledger->earlier_sessions;
    run_inputs inputs = {.hash = mix(ledger->pid, origin)};
    describe(&inputs, context);
    u32 site = call_site(c), now = LOAD(*run->overlapping), most = now > run->most ? now : run->most;
    u64 growth = self.arena_growth - run->earlier_growth, elements = inputs.elements;
    session_record *record = lock(origin);
    bool largest = record && (elements > record->largest_elements || !record->largest_run);
    if (record) {
        record->distinct_shapes += is_new_shape(inputs.hash);
        if (most > record->most_runs) record->most_runs = most;
        *(most > 1 && !largest ? &record->grown_for_overlap : &record->grown_for_input) += growth;
    }
    unlock();
    if (!largest) return;
    inputs = (run_inputs){.spelled = true};
    describe(&inputs, context);
    if ((record = lock(origin)) && elements >= record->largest_elements) {
        record->largest_elements = elements;
        record->largest_run = site;
        memcpy(record->largest_input, inputs.text, sizeof inputs.text);
    }
    unlock();
}

#include "ort/runs.h"

#include <stddef.h>
#include <string.h>
#include <sys/resource.h>

#include "ledger/run_file.h"

/* A run that takes this many bytes is slow enough for a system call at each node. */
enum { SLOW_RUN = 16 << 20 };
/* Checking a node of an unknown layout takes system calls, so it is given up after so many. */
enum { MOST_UNREADABLE = 64 };
enum { PLACES_TRIED = 8 };

/* Each session's path, by its inverted address. A forked worker inherits this, and no table of the ledger. */
static struct model {
    word session;
    u32 path;
} models[4096];
static u32 unreadable_nodes;

/* The session's place, or an empty one, or one to take over. */
static struct model *model_of(word session) {
    u64 first = mix(0, session);
    for (u64 i = first; i != first + PLACES_TRIED; i++) {
        struct model *place = &models[i % LENGTH(models)];
        if (!LOAD(place->session) || LOAD(place->session) == ~session) return place;
    }
    return &models[first % LENGTH(models)];
}

void runs_note_model(word session, const char *path) {
    if (!runs_are_wanted()) return;
    INSIDE_TRACER;
    u32 text = path && *path ? intern_text(path) : 0;
    struct model *place = model_of(session);
    STORE(place->path, text);
    STORE(place->session, ~session);
}

/* A thread comes back to the same record, which then has the texts of its last run. */
static run_record *claim(void) {
    size_t first = self.slot ? (size_t)(self.slot - ledger->threads) : 0;
    for (size_t i = first; i < first + MOST_RUNS; i++) {
        run_record *record = &ledger->runs[i % MOST_RUNS];
        /* The exchange settles which of two threads gets it. */
        if (!LOAD(record->taken) && !__atomic_exchange_n(&record->taken, 1, __ATOMIC_ACQUIRE)) return record;
    }
    return NULL;
}

void runs_begin(current_run *run, call *c, word session, void (*describe)(run_inputs *, void *), void *context) {
    run_record *record = runs_are_wanted() ? claim() : NULL;
    if (!record) return;
    *run = (current_run){record, self.run};
    run_inputs inputs = {.hash = mix(call_site(c), session)};
    describe(&inputs, context);
    if (inputs.hash != record->inputs_hash) {
        record->inputs_hash = inputs.hash;
        inputs = (run_inputs){.spelled = true};
        describe(&inputs, context);
        _Static_assert(sizeof record->inputs >= sizeof inputs.text, "the inputs fit");
        memcpy(record->inputs, inputs.text, sizeof inputs.text);
    }
    const struct model *model = model_of(session);
    record->model = LOAD(model->session) == ~session ? LOAD(model->path) : 0;
    record->bytes = record->pattern = record->refused = 0;
    record->op_type[0] = 0;
    PUBLISH(record->call, c->site);
    self.run = run;
    run_file_begin(record);
}

void runs_end(current_run *run) {
    if (!run->record) return;
    /* Fibers may end their calls in any order, and the outer run may then be gone. */
    self.run = self.run == run ? run->outer : NULL;
    STORE(run->record->call, 0);
    run_file_update(run->record, offsetof(run_record, inputs_hash));
    PUBLISH(run->record->taken, 0);
}

static u64 lowest_limit(void) {
    struct rlimit space = {RLIM_INFINITY, 0}, data = space;
    getrlimit(RLIMIT_AS, &space);
    getrlimit(RLIMIT_DATA, &data);
    rlim_t lowest = space.rlim_cur < data.rlim_cur ? space.rlim_cur : data.rlim_cur;
    return lowest == RLIM_INFINITY ? 0 : lowest;
}

void runs_note_failure(const current_run *run) {
    if (!run->record || !run->record->refused) return;
    run_record *kept = &ledger->refused_run;
    /* `taken` keeps a second thread from writing it at the same time. */
    if (__atomic_exchange_n(&kept->taken, 1, __ATOMIC_ACQUIRE)) return;
    STORE(kept->call, 0);
    run_record copy = *run->record;
    copy.call = 0;
    *kept = copy;
    ledger->refused_under = lowest_limit();
    ledger->refused_runs++;
    PUBLISH(kept->call, run->record->call);
    PUBLISH(kept->taken, 0);
}

/* A name that is too long keeps its end, where those of one model differ. */
static void copy_name(char *to, size_t room, node_text name) {
    size_t length = name.length < room ? name.length : room - 1;
    memcpy(to, name.start + name.length - length, length);
    to[length] = 0;
}

void runs_note_node(running_node *node) {
    run_record *record = self.run->record;
    /* ORT goes on without a memory pattern that it was refused. */
    record->refused = record->op_type[0] = 0;
    if (LOAD(unreadable_nodes) >= MOST_UNREADABLE) return;
    if (!nodes_read_names(node)) return (void)ADD(unreadable_nodes, 1);
    copy_name(record->node, sizeof record->node, node->names.name);
    copy_name(record->op_type, sizeof record->op_type, node->names.op_type);
    if (record->bytes >= SLOW_RUN) run_file_update(record, offsetof(run_record, inputs));
}

void runs_note_block(word address, u64 size) {
    run_record *record = self.run->record;
    if (!address && size) record->refused = size;
    if (!address || size < SMALLEST_TENSOR) return;
    /* The tally has yet to count this block. */
    u64 bytes = size + (self.tally && self.tally->now > 0 ? (u64)self.tally->now : 0);
    if (bytes <= record->bytes) return;
    record->bytes = bytes;
    if (!record->op_type[0] && !LOAD(unreadable_nodes) && size > record->pattern) record->pattern = size;
    if (bytes >= SLOW_RUN) run_file_update(record, offsetof(run_record, inputs));
}

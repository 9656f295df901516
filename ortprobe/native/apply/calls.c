/* The settings in the C API, and so in every binding that is built on it. */
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "apply/plan.h"
#include "ledger/thread.h"
#include "ort/originals.h"

/* Guards the twins and the shared arena. It is held across a fork, so that the child finds both whole. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }
static void guard_forks(void) { pthread_atfork(lock, unlock, unlock); }

/* Releases a status if its message has these words, and says whether it did. */
static bool drop_if_it_says(int runtime, word status, const char *words) {
    if (!status || !strstr((const char *)originals_get(runtime, SLOT_GET_ERROR_MESSAGE, status), words)) return false;
    originals_get(runtime, SLOT_RELEASE_STATUS, status);
    return true;
}

/* Sessions are made with a changed copy of the program's options. */

enum { ARENA_ALLOCATOR = 1, SAME_AS_REQUESTED = 1 };
/* Whose allocator the environment has. After a ReleaseEnv it may be a new environment. */
static enum { NOBODYS, OURS, PERHAPS_OURS, PROGRAMS } shared[MAX_RUNTIMES];

static word cpu_arena_info(int runtime) {
    word info = 0;
    originals_call(runtime, SLOT_CREATE_CPU_MEMORY_INFO, ARENA_ALLOCATOR, 0, (word)&info);
    return info;
}

static bool share_arena(int runtime, word env) {
    lock();
    if (shared[runtime] == NOBODYS || shared[runtime] == PERHAPS_OURS) {
        word (*create_config)(size_t, int, int, int, word *) =
            (void *)originals_function(runtime, SLOT_CREATE_ARENA_CFG);
        word info = cpu_arena_info(runtime), config = 0;
        originals_get(runtime, SLOT_RELEASE_STATUS, create_config(0, SAME_AS_REQUESTED, -1, -1, &config));
        originals_call(runtime, SLOT_CREATE_AND_REGISTER_ALLOCATOR, env, info, config);
        originals_get(runtime, SLOT_RELEASE_ARENA_CFG, config);
        originals_get(runtime, SLOT_RELEASE_MEMORY_INFO, info);
        shared[runtime] = OURS;
    }
    bool is_ours = shared[runtime] == OURS;
    unlock();
    return is_ours;
}

/* Before 1.23, ORT would refuse the program's allocator as a second one. The sessions that use ours keep it. */
static void make_way(int runtime, word env) {
    lock();
    if (shared[runtime] == OURS || shared[runtime] == PERHAPS_OURS) {
        word info = cpu_arena_info(runtime);
        originals_call(runtime, SLOT_UNREGISTER_ALLOCATOR, env, info, 0);
        originals_get(runtime, SLOT_RELEASE_MEMORY_INFO, info);
    }
    shared[runtime] = PROGRAMS;
    unlock();
}

static void doubt_environment(int runtime) {
    lock();
    if (shared[runtime] == OURS) shared[runtime] = PERHAPS_OURS;
    unlock();
}

/* An entry of the program's own stays: it may, for one, turn off an optimiser that breaks its model. */
static bool change_options(const setting *s, int runtime, word env, word options) {
    enum { CAN_READ_ENTRIES = 14 };
    int has_entry = 0;
    if (*s->key && originals_minor(runtime) >= CAN_READ_ENTRIES)
        originals_call(runtime, SLOT_HAS_SESSION_CONFIG_ENTRY, options, (word)s->key, (word)&has_entry);
    return !has_entry && (s->action != SHARED_ARENA || share_arena(runtime, env)) && plan_set(s, runtime, options);
}

static bool is_on_session(const setting *s) { return s->action == ON_SESSION || s->action == SHARED_ARENA; }

static word create_session(frame *f, const binding *b, int runtime, word *options) {
    word theirs = *options, copy = 0, status = 0;
    u32 changes = 0;
    if (theirs) originals_call(runtime, SLOT_CLONE_SESSION_OPTIONS, theirs, (word)&copy, 0);
    else originals_call(runtime, SLOT_CREATE_SESSION_OPTIONS, (word)&copy, 0, 0);
    FOR_EACH_SETTING(s)
    if (copy && is_on_session(s)) changes |= (u32)change_options(s, runtime, *argument(f, 0), copy) << (s - plan);
    if (changes) {
        *options = copy;
        status = arch_forward(f, b->original);
        *options = theirs;
    }
    originals_get(runtime, SLOT_RELEASE_SESSION_OPTIONS, copy);
    if (drop_if_it_says(runtime, status, "")) changes = 0;
    if (!changes && (status = arch_forward(f, b->original))) return status;
    FOR_EACH_SETTING(s)
    if (is_on_session(s)) plan_count(s, changes >> (s - plan) & 1);
    plan_after_load();
    return 0;
}

/* Run options cannot be copied, and one object may serve sessions with and without an arena. So each has a twin with
 * the settings, which gets every change that the program makes, a request to terminate included. */

typedef struct {
    word inverted; /* the program's options, in a form that no scan takes for a reference */
    word options;
    bool is_needless; /* the program asks for the setting itself */
} twin;

static void *twins;
/* For runs with no options. */
static word defaults[MAX_RUNTIMES];

static int compare(const void *one, const void *other) { return memcmp(one, other, sizeof(word)); }

static twin *twin_of(word options) {
    word inverted = ~options;
    twin **found = tfind(&inverted, &twins, compare);
    return found ? *found : NULL;
}

/* 0 if no setting is for runs. */
static word new_run_options(int runtime) {
    INSIDE_TRACER;
    word options = 0;
    FOR_EACH_SETTING(s)
    if (s->action == ON_RUN && (options || originals_call(runtime, SLOT_CREATE_RUN_OPTIONS, (word)&options, 0, 0)))
        plan_set(s, runtime, options);
    return options;
}

static void add_twin(int runtime, word theirs) {
    INSIDE_TRACER;
    word options = new_run_options(runtime);
    twin *made = options ? malloc(sizeof *made) : NULL;
    if (!made) return;
    *made = (twin){~theirs, options, false};
    lock();
    tsearch(made, &twins, compare);
    unlock();
}

static void remove_twin(int runtime, word theirs) {
    INSIDE_TRACER;
    lock();
    twin *found = twin_of(theirs);
    if (found) tdelete(found, &twins, compare);
    unlock();
    if (found) originals_get(runtime, SLOT_RELEASE_RUN_OPTIONS, found->options);
    free(found);
}

static void change_twin(frame *f, const function_rule *rule, int runtime) {
    INSIDE_TRACER;
    const word *given = f->registers;
    lock();
    twin *found = twin_of(given[0]);
    FOR_EACH_SETTING(s)
    if (found && s->action == ON_RUN && s->slot == rule->slot && !strcmp(s->key, (const char *)given[1]))
        found->is_needless = true;
    word options = found && !(found->is_needless && rule->slot == SLOT_ADD_RUN_CONFIG_ENTRY) ? found->options : 0;
    unlock();
    if (!options) return;
    word status = ((word (*)(word, word, word))originals_function(runtime, rule->slot))(options, given[1], given[2]);
    if (rule->returns_status) originals_get(runtime, SLOT_RELEASE_STATUS, status);
}

/* What to run with in place of the program's options, or 0. */
static word options_for_run(int runtime, word theirs) {
    lock();
    if (!theirs && !defaults[runtime]) defaults[runtime] = new_run_options(runtime);
    const twin *found = twin_of(theirs);
    word options = !theirs ? defaults[runtime] : found && !found->is_needless ? found->options : 0;
    unlock();
    return options;
}

/* ORT says this of a session with no such arena, before it has run anything. */
static const char NO_ARENA[] = "arena based allocator";

static void count_run(bool changed, u64 began) {
    FOR_EACH_SETTING(s)
    if (s->action == ON_RUN) plan_count(s, changed);
    plan_after_run(began);
}

/* The second argument of every kind of run is its options. */
static word forward_with(frame *f, const binding *b, word options) {
    word theirs = f->registers[1];
    f->registers[1] = options;
    word status = arch_forward(f, b->original);
    f->registers[1] = theirs;
    return status;
}

static word run(frame *f, const binding *b, int runtime) {
    u64 began = plan_before_run();
    word ours = options_for_run(runtime, f->registers[1]), status = ours ? forward_with(f, b, ours) : 0;
    bool changed = ours && !drop_if_it_says(runtime, status, NO_ARENA);
    if (!changed) status = arch_forward(f, b->original);
    count_run(changed, began);
    return status;
}

/* RunAsync takes the arguments of Run, and then a callback and its data. */
enum { OUTPUT_COUNT = 6, OUTPUTS, CALLBACK, USER_DATA, ASYNC_ARGUMENTS };

typedef struct {
    word given[ASYNC_ARGUMENTS];
    word ours;
    u64 began;
    int runtime;
} async_job;

static word run_now(const async_job *job, word options) {
    word (*plain_run)(word, word, word, word, word, word, word, word) =
        (void *)originals_function(job->runtime, SLOT_RUN);
    const word *a = job->given;
    return plain_run(a[0], options, a[2], a[3], a[4], a[5], a[OUTPUT_COUNT], a[OUTPUTS]);
}

static void on_job_done(async_job *job, word outputs, UNUSED size_t count, word status) {
    bool changed = job->ours && !drop_if_it_says(job->runtime, status, NO_ARENA);
    if (job->ours && !changed) status = run_now(job, job->given[1]);
    count_run(changed, job->began);
    async_job done = *job;
    free(job);
    void (*callback)(word, word, size_t, word) = (void *)done.given[CALLBACK];
    callback(done.given[USER_DATA], outputs, status ? 0 : done.given[OUTPUT_COUNT], status);
}

static void *do_job(void *given) {
    async_job *job = given;
    on_job_done(job, job->given[OUTPUTS], 0, run_now(job, job->ours ? job->ours : job->given[1]));
    return NULL;
}

/* A session of one thread has no pool to run on, so the run gets a thread of its own. */
static word run_async(frame *f, const binding *b, int runtime) {
    async_job *job = *argument(f, CALLBACK) ? malloc(sizeof *job) : NULL;
    if (!job) return arch_forward(f, b->original);
    *job = (async_job){{0}, options_for_run(runtime, f->registers[1]), plan_before_run(), runtime};
    for (int i = 0; i < ASYNC_ARGUMENTS; i++) job->given[i] = *argument(f, i);
    *argument(f, CALLBACK) = (word)on_job_done;
    *argument(f, USER_DATA) = (word)job;
    word status = forward_with(f, b, job->ours ? job->ours : job->given[1]);
    if (!status) return 0;
    pthread_t thread;
    const char *message = (const char *)originals_get(runtime, SLOT_GET_ERROR_MESSAGE, status);
    if (strstr(message, "thread pool") && !pthread_create(&thread, NULL, do_job, job)) {
        pthread_detach(thread);
        return originals_get(runtime, SLOT_RELEASE_STATUS, status), 0;
    }
    count_run(false, job->began);
    free(job);
    return status;
}

/* The call's step with this action, or NULL. */
static const step *step_of(const function_rule *rule, u8 action) {
    for (const step *s = rule->steps; s < rule->steps + rule->total; s++)
        if (s->action == action) return s;
    return NULL;
}

static bool changes_run_options(const function_rule *rule) {
    const step *subject = step_of(rule, STEP_USE_SUBJECT);
    return subject && subject->type == TYPE_RUN_OPTIONS && subject->other;
}

bool apply_concerns(const function_rule *rule) {
    static const u16 slots[] = {SLOT_RUN,
                                SLOT_RUN_WITH_BINDING,
                                SLOT_RUN_ASYNC,
                                SLOT_CREATE_RUN_OPTIONS,
                                SLOT_RELEASE_RUN_OPTIONS,
                                SLOT_RELEASE_SESSION,
                                SLOT_RELEASE_ENV,
                                SLOT_REGISTER_ALLOCATOR,
                                SLOT_CREATE_AND_REGISTER_ALLOCATOR,
                                SLOT_CREATE_AND_REGISTER_ALLOCATOR_V2};
    bool found = step_of(rule, STEP_CHECK_OPTIONS) || changes_run_options(rule);
    for (size_t i = 0; i < LENGTH(slots); i++) found |= !rule->table && rule->slot == slots[i];
    return found && plan->action;
}

word apply_call(frame *f, const binding *b) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    const function_rule *rule = &function_rules[b->data >> 8];
    const step *options = step_of(rule, STEP_CHECK_OPTIONS);
    int runtime = b->data & 0xff, slot = rule->table ? -1 : rule->slot;
    if (options) return create_session(f, b, runtime, argument(f, options->argument));
    switch (slot) {
    case SLOT_RUN:
    case SLOT_RUN_WITH_BINDING: return run(f, b, runtime);
    case SLOT_RUN_ASYNC: return run_async(f, b, runtime);
    case SLOT_RELEASE_RUN_OPTIONS: remove_twin(runtime, f->registers[0]); break;
    case SLOT_RELEASE_ENV: doubt_environment(runtime); break;
    case SLOT_REGISTER_ALLOCATOR:
    case SLOT_CREATE_AND_REGISTER_ALLOCATOR:
    case SLOT_CREATE_AND_REGISTER_ALLOCATOR_V2: make_way(runtime, f->registers[0]); break;
    }
    word result = arch_forward(f, b->original);
    if (rule->returns_status && result) return result;
    if (slot == SLOT_CREATE_RUN_OPTIONS) add_twin(runtime, *(word *)f->registers[0]);
    if (slot == SLOT_RELEASE_SESSION) plan_trim();
    if (changes_run_options(rule)) change_twin(f, rule, runtime);
    return result;
}

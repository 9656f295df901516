/* Threads that ORT and its libraries start. One counts until it is joined or, if detached, until it ends. */
#include <pthread.h>
#include <stdlib.h>

#include "hooks/os_resources.h"
#include "ledger/tally.h"

enum { DETACHED = 1, ENDED = 2 };

typedef struct {
    void *(*run)(void *);
    void *argument;
    creation created;
    u64 flags;
    bool pooled;
    u32 arrivals; /* under the lock: whichever of the two threads comes first writes the record, and the last frees this
                   */
    spinlock lock;
} launch;

static u32 create_text, c11_create_text;

static void arrive(launch *l, const pthread_t *thread) {
    spin_lock(&l->lock);
    bool first = !l->arrivals++;
    if (first && LOAD(gate.open)) system_add(SITE_THREAD, *thread, &(system_record){.extra = l->flags}, l->created);
    spin_unlock(&l->lock);
    if (!first) free(l);
}

static void advance(pthread_t thread, u64 flag) {
    if (!system_recording()) return;
    system_record *found = table_find(system_lock(), SYSTEM, system_key(SITE_THREAD, thread));
    if (found && (found->extra |= flag) == (DETACHED | ENDED)) system_end(found);
    system_unlock();
}

static void on_thread_end(UNUSED const int *mark) { advance(pthread_self(), ENDED); }

static void *start(void *context) {
    launch *l = context;
    void *(*run)(void *) = l->run, *argument = l->argument;
    self.pooled = l->pooled;
    u32 in_call = l->pooled && LOAD(gate.open) ? key_of(l->created.site)->call : 0;
    self.started_by = in_call ? site_at(in_call)->origin : 0;
    arrive(l, &(pthread_t){pthread_self()});
    ON_LEAVING(on_thread_end) UNUSED const int mark = 0;
    return run(argument);
}

/* NULL if the thread is not recorded. */
static launch *prepare(frame *f, const binding *b, u32 function, word run, word argument, u64 flags) {
    u16 traits;
    if (!system_wanted(b->data, false, &traits) || !system_recording()) return NULL;
    creation created = creation_here(SITE_THREAD, function, traits, &f->from);
    launch *l = created.site ? malloc(sizeof *l) : NULL;
    if (l) *l = (launch){(void *(*)(void *))run, (void *)argument, created, flags, working_for_runtime(), 0, 0};
    if (l && self.tally) self.tally->threads++, self.tally->pools = self.tally->now;
    return l;
}

/* `index` is the argument that holds the thread's function, which its own argument follows. */
static word launch_thread(frame *f, const binding *b, launch *l, int index) {
    if (!l) return pass_through(f, b);
    pthread_t *thread = (pthread_t *)f->registers[0];
    f->registers[index] = (word)start;
    f->registers[index + 1] = (word)l;
    int error = (int)call_original(f, b);
    if (error) free(l);
    else arrive(l, thread);
    return (word)error;
}

static word on_create(frame *f, const binding *b) {
    int state = PTHREAD_CREATE_JOINABLE;
    if (f->registers[1]) pthread_attr_getdetachstate((pthread_attr_t *)f->registers[1], &state);
    u64 flags = state == PTHREAD_CREATE_DETACHED ? DETACHED : 0;
    return launch_thread(f, b, prepare(f, b, create_text, f->registers[2], f->registers[3], flags), 2);
}

/* A thrd_t is a pthread_t, and the thread's int comes back in the register of a pointer. */
static word on_c11_create(frame *f, const binding *b) {
    return launch_thread(f, b, prepare(f, b, c11_create_text, f->registers[1], f->registers[2], 0), 1);
}

static word on_join(frame *f, const binding *b) {
    if (!system_recording()) return pass_through(f, b);
    /* Once joined, the id can be another thread's at once, so the record is set aside beforehand. */
    u64 key = system_key(SITE_THREAD, f->registers[0]), aside = key | 1;
    shard *s = system_lock();
    system_record *found = table_find(s, SYSTEM, key), record;
    if (found) {
        record = *found;
        system_end(found);
        system_store(aside, &record);
    }
    system_unlock();
    if (!found) return pass_through(f, b);
    word error = call_original(f, b);
    if (!LOAD(gate.open)) return error;
    found = table_find(system_lock(), SYSTEM, aside);
    if (found && (int)error) {
        system_end(found);
        system_store(key, &record);
    } else if (found) system_end(found);
    system_unlock();
    return error;
}

static word on_detach(frame *f, const binding *b) {
    advance(f->registers[0], DETACHED);
    return pass_through(f, b);
}

void pthreads_start(void) {
    create_text = intern_text("pthread_create");
    imports_add("pthread_create", FRAMED(on_create), 0, HOOK_NOT_IN_ALLOCATORS | HOOK_NOT_IN_PYTHON | HOOK_TELLS_OWNER);
    c11_create_text = intern_text("thrd_create");
    imports_add("thrd_create", FRAMED(on_c11_create), 0,
                HOOK_NOT_IN_ALLOCATORS | HOOK_NOT_IN_PYTHON | HOOK_TELLS_OWNER);
    imports_add("thrd_join", FRAMED(on_join), 0, HOOK_NOT_IN_ALLOCATORS);
    imports_add("thrd_detach", FRAMED(on_detach), 0, HOOK_NOT_IN_ALLOCATORS);
    imports_add("pthread_clockjoin_np", FRAMED(on_join), 0, HOOK_NOT_IN_ALLOCATORS);
    imports_add("pthread_join", FRAMED(on_join), 0, HOOK_NOT_IN_ALLOCATORS);
    imports_add("pthread_tryjoin_np", FRAMED(on_join), 0, HOOK_NOT_IN_ALLOCATORS);
    imports_add("pthread_timedjoin_np", FRAMED(on_join), 0, HOOK_NOT_IN_ALLOCATORS);
    imports_add("pthread_detach", FRAMED(on_detach), 0, HOOK_NOT_IN_ALLOCATORS);
}

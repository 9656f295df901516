#include "player.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* A run is judged by the names on its stacks, so these functions must be neither inlined, cloned nor merged. */
#if __has_attribute(noipa)
#define NAMED __attribute__((noipa))
#else
#define NAMED __attribute__((noinline))
#endif

#define EACH_PART(X)                                                                                                   \
    X(faulty) X(thread_cache) X(early_cache) X(midway_cache) X(late_cache) X(bursty_queue) X(item_pool) X(singleton)   \
    X(swinging_queue) X(ramping_queue) X(late_burst) X(batch) X(reloader) X(several_models) X(session_pool)
#define NAME_OF(part) #part,
static const char *const parts[] = {EACH_PART(NAME_OF) NULL};
enum { FAULTY, THREAD_CACHE, PARTS = sizeof parts / sizeof *parts - 1 };

enum { PUT, FREE, FILL, RUN, USE, DROP, LINK, PUSH, APPEND };
static const char *const verbs[] = {"put", "free", "fill", "run", "use", "drop", "link", "push", "append", NULL};
enum { NOTHING, TENSOR, OUTPUT, OPTIONS, STATUS, SESSION, HEAP, FD, MAPPING };
static const char *const resources[] = {"",        "tensor", "output", "options", "status",
                                        "session", "heap",   "fd",     "mapping", NULL};

typedef struct {
    int request, part, verb, resource, slot, size;
} step;

typedef struct {
    int resource, size, descriptor;
    void *pointer;
} item;

typedef struct node {
    struct node *next;
    item item;
} node;

typedef struct {
    char *bytes;
    size_t used, capacity;
} buffer;

const OrtApi *api;
OrtEnv *env;
OrtSession *session;

/* Guards the rest, so that the steps are played in order whichever thread serves a request. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static buffer steps, kept_items, kept_bytes;
static size_t played;
static int request, slot_counts[PARTS];
static item *shared_slots[PARTS];
static node *kept_list;
static __thread item *thread_slots;
static pthread_key_t thread_exit;

void die(const char *message) {
    fprintf(stderr, "error: %s\n", message);
    _exit(2);
}

void check(OrtStatus *status) {
    if (status) die(api->GetErrorMessage(status));
}

void stall(int descriptor) {
    if (write(descriptor, "", 1) != 1) die("cannot write to the pipe");
    for (;;) pause();
}

static OrtValue *create_tensor(size_t bytes) {
    OrtAllocator *allocator;
    OrtValue *tensor;
    int64_t length = (int64_t)(bytes / sizeof(float));
    check(api->GetAllocatorWithDefaultOptions(&allocator));
    check(api->CreateTensorAsOrtValue(allocator, &length, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &tensor));
    return tensor;
}

OrtSession *load(const char *path, const char *kernel) {
    OrtSessionOptions *options;
    OrtSession *loaded;
    check(api->CreateSessionOptions(&options));
    check(api->SetIntraOpNumThreads(options, 1));
    if (kernel) check(api->RegisterCustomOpsLibrary_V2(options, kernel));
    check(api->CreateSession(env, path, options, &loaded));
    api->ReleaseSessionOptions(options);
    return loaded;
}

OrtValue *infer(OrtSession *model, int instruction) {
    OrtValue *input = create_tensor(TENSOR_LENGTH * sizeof(float)), *output = NULL;
    float *x;
    check(api->GetTensorMutableData(input, (void **)&x));
    x[0] = (float)instruction;
    const OrtValue *inputs[] = {input};
    check(api->Run(model, NULL, (const char *[]){"x"}, inputs, 1, (const char *[]){"y"}, 1, &output));
    api->ReleaseValue(input);
    return output;
}

static OrtSession *load_numbered(int number) {
    char path[32];
    snprintf(path, sizeof path, "model-%d.onnx", number);
    return load(path, NULL);
}

static item make(const step *s) {
    item made = {.resource = s->resource, .size = s->size};
    switch (s->resource) {
    case TENSOR: made.pointer = create_tensor(s->size); break;
    case OUTPUT: made.pointer = infer(session, DO_NOTHING); break;
    case OPTIONS: check(api->CreateRunOptions((OrtRunOptions **)&made.pointer)); break;
    case STATUS: made.pointer = api->CreateStatus(ORT_FAIL, "refused"); break;
    case SESSION: made.pointer = load_numbered(s->size); break;
    case HEAP: made.pointer = memset(malloc(s->size), 1, s->size); break;
    default:
        if ((made.descriptor = open("model.onnx", O_RDONLY)) < 0) die("cannot open model.onnx");
        if (s->resource == FD) break;
        made.pointer = mmap(NULL, s->size, PROT_READ, MAP_PRIVATE, made.descriptor, 0);
        if (made.pointer == MAP_FAILED) die("cannot map model.onnx");
        close(made.descriptor);
    }
    /* Or the compiler may remove an allocation that is dropped. */
    __asm__ volatile("" : : "r"(made.pointer) : "memory");
    return made;
}

static void release(item *held) {
    switch (held->resource) {
    case TENSOR:
    case OUTPUT: api->ReleaseValue(held->pointer); break;
    case OPTIONS: api->ReleaseRunOptions(held->pointer); break;
    case STATUS: api->ReleaseStatus(held->pointer); break;
    case SESSION: api->ReleaseSession(held->pointer); break;
    case HEAP: free(held->pointer); break;
    case FD: close(held->descriptor); break;
    case MAPPING: munmap(held->pointer, held->size); break;
    }
    *held = (item){NOTHING};
}

static void *extend(buffer *b, size_t size) {
    if (b->used + size > b->capacity) {
        while (b->used + size > b->capacity) b->capacity = b->capacity ? 2 * b->capacity : 64;
        b->bytes = realloc(b->bytes, b->capacity);
    }
    b->used += size;
    return memset(b->bytes + b->used - size, 0, size);
}

static item *slots_of(int part) {
    if (part != THREAD_CACHE) return shared_slots[part];
    if (!thread_slots) {
        thread_slots = calloc(slot_counts[THREAD_CACHE], sizeof(item));
        pthread_setspecific(thread_exit, &thread_exit); /* Any value makes the destructor run. */
    }
    return thread_slots;
}

/* All verbs make their item at this one place, so a stack does not give away what becomes of it. */
NAMED static void place(const step *s, item *slot) {
    item made = make(s);
    if (s->verb == PUT || s->verb == FILL) *slot = made;
    if (s->verb == USE) release(&made);
    if (s->verb == PUSH) *(item *)extend(&kept_items, sizeof made) = made;
    if (s->verb == LINK) {
        node *first = malloc(sizeof *first);
        *first = (node){kept_list, made};
        kept_list = first;
    }
}

static void play(const step *s) {
    item *slots = slots_of(s->part), *slot = &slots[s->slot];
    if (s->verb == PUT || s->verb == FREE) release(slot);
    switch (s->verb) {
    case FREE: break;
    case RUN: api->ReleaseValue(infer(slot->pointer, DO_NOTHING)); break;
    case APPEND: extend(&kept_bytes, s->size); break;
    case FILL:
        for (item *each = slots; each < slot; each++)
            if (each->resource == NOTHING) place(s, each);
        break;
    default: place(s, slot);
    }
}

/* The empty statement keeps the call from becoming a jump, which would take the name off the stack. */
#define DEFINE(part)                                                                                                   \
    NAMED static void part(const step *s) {                                                                            \
        play(s);                                                                                                       \
        __asm__ volatile("");                                                                                          \
    }
EACH_PART(DEFINE)
#define ADDRESS_OF(part) part,

void player_play_request(void) {
    static void (*const functions[])(const step *) = {EACH_PART(ADDRESS_OF)};
    pthread_mutex_lock(&lock);
    const step *all = (const step *)steps.bytes;
    for (; played < steps.used / sizeof(step) && all[played].request == request; played++)
        functions[all[played].part](&all[played]);
    request++;
    pthread_mutex_unlock(&lock);
}

static void release_all(item *items, size_t count) {
    for (size_t i = 0; items && i < count; i++) release(&items[i]);
    free(items);
}

void player_close_thread(void) {
    release_all(thread_slots, slot_counts[THREAD_CACHE]);
    thread_slots = NULL;
}

static void on_thread_exit(void *unused) { (void)unused, player_close_thread(); }

static int index_of(const char *word, const char *const *words) {
    for (int i = 0; words[i]; i++)
        if (!strcmp(word, words[i])) return i;
    die("unknown word in the steps");
}

void player_open(const char *path) {
    FILE *file = fopen(path, "r");
    if (!file) die("cannot open the steps");
    char part[16], verb[16], resource[16];
    for (step s; fscanf(file, "%d %15s %15s %15s %d %d", &s.request, part, verb, resource, &s.slot, &s.size) == 6;) {
        s.part = index_of(part, parts);
        s.verb = index_of(verb, verbs);
        s.resource = index_of(resource, resources);
        if (s.slot >= slot_counts[s.part]) slot_counts[s.part] = s.slot + 1;
        *(step *)extend(&steps, sizeof s) = s;
    }
    fclose(file);
    for (int i = 0; i < PARTS; i++) shared_slots[i] = calloc(slot_counts[i], sizeof(item));
    pthread_key_create(&thread_exit, on_thread_exit);
}

void player_close(bool faulty_too) {
    player_close_thread();
    free(steps.bytes);
    for (int i = FAULTY + 1; i < PARTS; i++) release_all(shared_slots[i], slot_counts[i]);
    if (!faulty_too) return;
    release_all(shared_slots[FAULTY], slot_counts[FAULTY]);
    release_all((item *)kept_items.bytes, kept_items.used / sizeof(item));
    for (node *first; (first = kept_list); free(first)) {
        kept_list = first->next;
        release(&first->item);
    }
    free(kept_bytes.bytes);
}

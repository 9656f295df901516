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

enum { EARLY_CACHE, MIDWAY_CACHE, LATE_CACHE, BURSTY_QUEUE, ITEM_POOL, SINGLETON, THREAD_CACHE, FAULTY, PARTS };
enum { PUT, FREE, USE, DROP, LINK, PUSH, APPEND };
enum { NOTHING, TENSOR, OUTPUT, OPTIONS, STATUS, HEAP, FD, MAPPING };
static const char *const parts[] = {"early_cache",  "midway_cache", "late_cache",
                                    "bursty_queue", "item_pool",    "singleton",
                                    "thread_cache", "faulty",       NULL};
static const char *const verbs[] = {"put", "free", "use", "drop", "link", "push", "append", NULL};
static const char *const resources[] = {"", "tensor", "output", "options", "status", "heap", "fd", "mapping", NULL};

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
static OrtValue *(*infer_output)(void);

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

OrtValue *create_tensor(size_t bytes) {
    OrtAllocator *allocator;
    OrtValue *tensor;
    int64_t length = (int64_t)(bytes / sizeof(float));
    check(api->GetAllocatorWithDefaultOptions(&allocator));
    check(api->CreateTensorAsOrtValue(allocator, &length, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &tensor));
    return tensor;
}

static item make(const step *s) {
    item made = {.resource = s->resource, .size = s->size};
    switch (s->resource) {
    case TENSOR: made.pointer = create_tensor(s->size); break;
    case OUTPUT: made.pointer = infer_output(); break;
    case OPTIONS: check(api->CreateRunOptions((OrtRunOptions **)&made.pointer)); break;
    case STATUS: made.pointer = api->CreateStatus(ORT_FAIL, "refused"); break;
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

static void update(item *slots, const step *s) {
    release(&slots[s->slot]);
    if (s->verb == PUT) slots[s->slot] = make(s);
}

/* The empty statement keeps the call from becoming a jump, which would take the name off the stack. */
#define SHARED_PART(name)                                                                                              \
    NAMED static void name(const step *s) {                                                                            \
        update(shared_slots[s->part], s);                                                                              \
        __asm__ volatile("");                                                                                          \
    }
SHARED_PART(early_cache)
SHARED_PART(midway_cache)
SHARED_PART(late_cache)
SHARED_PART(bursty_queue)
SHARED_PART(item_pool)
SHARED_PART(singleton)

NAMED static void thread_cache(const step *s) {
    if (!thread_slots) {
        thread_slots = calloc(slot_counts[THREAD_CACHE], sizeof(item));
        pthread_setspecific(thread_exit, &thread_exit); /* Any value makes the destructor run. */
    }
    update(thread_slots, s);
    __asm__ volatile("");
}

NAMED static void faulty(const step *s) {
    if (s->verb == APPEND) {
        extend(&kept_bytes, s->size);
    } else {
        item made = make(s);
        if (s->verb == USE) release(&made);
        if (s->verb == PUSH) *(item *)extend(&kept_items, sizeof made) = made;
        if (s->verb == LINK) {
            node *first = malloc(sizeof *first);
            *first = (node){kept_list, made};
            kept_list = first;
        }
    }
    __asm__ volatile("");
}

void player_play_request(void) {
    static void (*const play[PARTS])(const step *) = {early_cache, midway_cache, late_cache,   bursty_queue,
                                                      item_pool,   singleton,    thread_cache, faulty};
    pthread_mutex_lock(&lock);
    const step *all = (const step *)steps.bytes;
    for (; played < steps.used / sizeof(step) && all[played].request == request; played++)
        play[all[played].part](&all[played]);
    request++;
    pthread_mutex_unlock(&lock);
}

static void release_all(item *items, size_t count) {
    for (size_t i = 0; items && i < count; i++) release(&items[i]);
    free(items);
}

static void release_thread_slots(void *unused) {
    (void)unused;
    release_all(thread_slots, slot_counts[THREAD_CACHE]);
    thread_slots = NULL;
}

static int index_of(const char *word, const char *const *words) {
    for (int i = 0; words[i]; i++)
        if (!strcmp(word, words[i])) return i;
    die("unknown word in the steps");
}

void player_open(const char *path, OrtValue *(*infer)(void)) {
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
    for (int i = 0; i < THREAD_CACHE; i++) shared_slots[i] = calloc(slot_counts[i], sizeof(item));
    pthread_key_create(&thread_exit, release_thread_slots);
    infer_output = infer;
}

void player_close(void) {
    release_thread_slots(NULL);
    for (int i = 0; i < THREAD_CACHE; i++) release_all(shared_slots[i], slot_counts[i]);
    release_all((item *)kept_items.bytes, kept_items.used / sizeof(item));
    for (node *first; (first = kept_list); free(first)) {
        kept_list = first->next;
        release(&first->item);
    }
    free(kept_bytes.bytes);
    free(steps.bytes);
}

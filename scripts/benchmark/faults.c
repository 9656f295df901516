/* faults LIBRARY MODEL FAULT: repeats one planted fault. Without arguments, it lists "FAULT<tab>description".
 *
 * Each fault lies in a function named plant_*, so a record that points at it has that name in its stack.
 * The fault "none" is the control.
 */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "harness.h"

enum { REPEATS = 24 };

static const char *model;
static OrtSession *session;
static OrtValue *kept[REPEATS];
static int kept_count;

static void plant_status(void) {
    size_t count;
    OrtValue *tensor = create_small_tensor();
    if (!api->GetValueCount(tensor, &count)) die("a tensor has a value count");
    api->ReleaseValue(tensor);
}

static void plant_output(void) { run_custom_op(session); }

static void plant_session(void) { create_session(model, true); }

static void plant_env(void) {
    OrtEnv *again;
    check(api->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "again", &again));
}

static void plant_name(void) {
    char *name;
    check(api->SessionGetInputName(session, 0, allocator, &name));
}

static void plant_pile(void) { kept[kept_count++] = create_small_tensor(); }

static void plant_double_release(void) {
    OrtValue *tensor = create_small_tensor();
    api->ReleaseValue(tensor);
    api->ReleaseValue(tensor);
}

static OrtAllocator *kernel_allocator(OrtKernelContext *context) {
    OrtMemoryInfo *cpu;
    OrtAllocator *result;
    check(api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &cpu));
    check(api->KernelContext_GetAllocator(context, cpu, &result));
    api->ReleaseMemoryInfo(cpu);
    return result;
}

static void plant_allocator(OrtKernelContext *context) { kernel_allocator(context); }

static void plant_arena(OrtKernelContext *context) {
    OrtAllocator *arena = kernel_allocator(context);
    void *buffer;
    check(api->AllocatorAlloc(arena, 4096, &buffer));
    api->ReleaseAllocator(arena);
}

static void plant_byte(OrtKernelContext *context) {
    (void)context;
    if (!malloc(1)) die("out of memory");
}

static void plant_mapping(OrtKernelContext *context) {
    (void)context;
    int file = open(model, O_RDONLY);
    if (mmap(NULL, 1, PROT_READ, MAP_PRIVATE, file, 0) == MAP_FAILED) die("cannot map the model");
    close(file);
}

static void plant_descriptor(OrtKernelContext *context) {
    (void)context;
    if (open(model, O_RDONLY) < 0) die("cannot open the model");
}

static void plant_uninitialised(OrtKernelContext *context) {
    (void)context;
    int *volatile flag = malloc(sizeof *flag);
    if (*flag) getpid();
    free(flag);
}

static void plant_overflow(OrtKernelContext *context) {
    (void)context;
    char *volatile text = malloc(10);
    text[10] = 0; /* Within the allocator's padding, so the program survives. */
    free(text);
}

static const struct fault {
    const char *name, *description;
    void (*in_caller)(void);
    void (*in_kernel)(OrtKernelContext *);
    bool keeps_pile;
} faults[] = {
    {"none", "no fault", NULL, NULL, false},
    {"status", "status of a failed call", plant_status, NULL, false},
    {"output", "output of `Run`", plant_output, NULL, false},
    {"session", "session", plant_session, NULL, false},
    {"env", "second `CreateEnv`", plant_env, NULL, false},
    {"name", "name from `SessionGetInputName`", plant_name, NULL, false},
    {"reachable", "tensors kept in a global array", plant_pile, NULL, true},
    {"pile", "tensors that pile up until just before exit", plant_pile, NULL, false},
    {"double-release", "tensor released twice", plant_double_release, NULL, false},
    {"allocator", "kernel: `KernelContext_GetAllocator`", NULL, plant_allocator, false},
    {"arena", "kernel: buffer from the arena", NULL, plant_arena, false},
    {"byte", "kernel: 1 byte of heap", NULL, plant_byte, false},
    {"mapping", "kernel: file mapping", NULL, plant_mapping, false},
    {"descriptor", "kernel: file descriptor", NULL, plant_descriptor, false},
    {"uninitialised", "kernel: branch on uninitialised memory", NULL, plant_uninitialised, false},
    {"overflow", "kernel: write past a block", NULL, plant_overflow, false},
};

int main(int argc, char **argv) {
    const struct fault *fault = NULL;
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) {
        if (argc == 1) printf("%s\t%s\n", faults[i].name, faults[i].description);
        if (argc == 4 && !strcmp(argv[3], faults[i].name)) fault = &faults[i];
    }
    if (argc == 1) return 0;
    if (!fault) die("usage: faults LIBRARY MODEL FAULT");
    model = argv[2];
    kernel = fault->in_kernel;
    open_runtime(argv[1]);
    session = create_session(model, true);
    for (int i = 0; i < REPEATS; i++) {
        if (fault->in_caller) fault->in_caller();
        api->ReleaseValue(run_custom_op(session));
    }
    while (!fault->keeps_pile && kept_count) api->ReleaseValue(kept[--kept_count]);
    api->ReleaseSession(session);
    close_runtime();
    puts("finished");
    return 0;
}

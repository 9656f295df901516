/* loop LIBRARY WORKLOAD [MODEL]: a workload that runs in slices, so that several copies can take turns.
 *
 * It prints "ready PID". For each count on standard input it runs that many iterations and prints
 * "cpu NANOSECONDS", the process's CPU time for one iteration. At the end of the input it tears down.
 */
#include <pthread.h>
#include <time.h>
#include <unistd.h>

#include "harness.h"

enum { THREADS = 8, TOKENS = 32, BLOCKS_PER_RUN = 10000 };

static const char *model;
static OrtSession *session;

static void tensors(long count) {
    while (count--) api->ReleaseValue(create_small_tensor());
}

static void *tensor_thread(void *count) {
    tensors((long)count);
    return NULL;
}

static void threads(long count) {
    pthread_t ids[THREADS];
    for (long i = 0; i < THREADS; i++)
        if (pthread_create(&ids[i], NULL, tensor_thread, (void *)((count + i) / THREADS))) die("no thread");
    for (int i = 0; i < THREADS; i++) pthread_join(ids[i], NULL);
}

static void sessions(long count) {
    while (count--) api->ReleaseSession(create_session(model, false));
}

static OrtValue *create_tokens(int64_t value) {
    OrtValue *tensor;
    int64_t shape[] = {1, TOKENS}, *data;
    check(api->CreateTensorAsOrtValue(allocator, shape, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &tensor));
    check(api->GetTensorMutableData(tensor, (void **)&data));
    for (int i = 0; i < TOKENS; i++) data[i] = value;
    return tensor;
}

static void inferences(long count) {
    const char *names[] = {"input_ids", "attention_mask", "token_type_ids"}, *result = "last_hidden_state";
    if (!session) session = create_session(model, false);
    OrtValue *inputs[] = {create_tokens(2000), create_tokens(1), create_tokens(0)};
    while (count--) {
        OrtValue *output = NULL;
        check(api->Run(session, NULL, names, (const OrtValue **)inputs, 3, &result, 1, &output));
        api->ReleaseValue(output);
    }
    for (int i = 0; i < 3; i++) api->ReleaseValue(inputs[i]);
}

static long blocks_to_leak;

static void leak_blocks(OrtKernelContext *context) {
    (void)context;
    for (long i = 0; i < blocks_to_leak; i++) {
        void *volatile block = malloc(16);
        if (!block) die("out of memory");
    }
}

/* An iteration is one block that a custom operator never frees. */
static void blocks(long count) {
    kernel = leak_blocks;
    if (!session) session = create_session(model, true);
    for (; count > 0; count -= blocks_to_leak) {
        blocks_to_leak = count < BLOCKS_PER_RUN ? count : BLOCKS_PER_RUN;
        api->ReleaseValue(run_custom_op(session));
    }
}

static const struct {
    const char *name;
    void (*run)(long count);
    int arguments;
} workloads[] = {
    {"tensor", tensors, 3},       {"threads", threads, 3}, {"session", sessions, 4},
    {"inference", inferences, 4}, {"blocks", blocks, 4},
};

static double cpu_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int argc, char **argv) {
    void (*run)(long) = NULL;
    for (size_t i = 0; i < sizeof workloads / sizeof *workloads; i++)
        if (argc == workloads[i].arguments && !strcmp(argv[2], workloads[i].name)) run = workloads[i].run;
    if (!run) die("usage: loop LIBRARY tensor|threads, or loop LIBRARY session|inference|blocks MODEL");
    model = argv[3];
    open_runtime(argv[1]);
    run(0); /* Creates the session, if the workload keeps one. */
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("ready %d\n", getpid());
    for (long count; scanf("%ld", &count) == 1 && count > 0;) {
        double start = cpu_nanoseconds();
        run(count);
        printf("cpu %.2f\n", (cpu_nanoseconds() - start) / count);
    }
    api->ReleaseSession(session);
    close_runtime();
    return 0;
}

/* A custom-op library whose one operator, servers::Serve, plays kernel.steps. Every server loads it. */
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "player.h"

static OrtCustomOpDomain *domain;

static const char *op_name(const OrtCustomOp *op) { return (void)op, "Serve"; }
static const char *op_provider(const OrtCustomOp *op) { return (void)op, NULL; }
static size_t op_arity(const OrtCustomOp *op) { return (void)op, 1; }

static ONNXTensorElementDataType op_type(const OrtCustomOp *op, size_t index) {
    return (void)op, (void)index, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
}

static OrtCustomOpInputOutputCharacteristic op_required(const OrtCustomOp *op, size_t index) {
    return (void)op, (void)index, INPUT_OUTPUT_REQUIRED;
}

static void *op_create(const OrtCustomOp *op, const OrtApi *table, const OrtKernelInfo *info) {
    player_open("kernel.steps");
    return (void)op, (void)table, (void)info, NULL;
}

static void op_destroy(void *state) {
    (void)state;
    player_close(true);
}

static void op_compute(void *state, OrtKernelContext *context) {
    (void)state;
    const OrtValue *input;
    OrtValue *output;
    float *x, *y;
    check(api->KernelContext_GetInput(context, 0, &input));
    check(api->KernelContext_GetOutput(context, 0, (int64_t[]){TENSOR_LENGTH}, 1, &output));
    check(api->GetTensorMutableData((OrtValue *)input, (void **)&x));
    check(api->GetTensorMutableData(output, (void **)&y));
    memset(y, 0, TENSOR_LENGTH * sizeof *y);
    void *volatile scratch = malloc(512); /* While the kernel stalls, only this thread's stack points to it. */
    int instruction = (int)x[0];
    if (instruction == PLAY) player_play_request();
    else if (instruction != DO_NOTHING) stall(instruction);
    free(scratch);
}

static const OrtCustomOp serve_op = {
    .version = 8, /* Later versions need more callbacks. */
    .CreateKernel = op_create,
    .GetName = op_name,
    .GetExecutionProviderType = op_provider,
    .GetInputType = op_type,
    .GetInputTypeCount = op_arity,
    .GetOutputType = op_type,
    .GetOutputTypeCount = op_arity,
    .KernelCompute = op_compute,
    .KernelDestroy = op_destroy,
    .GetInputCharacteristic = op_required,
    .GetOutputCharacteristic = op_required,
};

/* A server may hold thousands of descriptors, and the usual soft limit is 1,024. */
static void allow_more_descriptors(void) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

__attribute__((visibility("default"))) OrtStatus *RegisterCustomOps(OrtSessionOptions *options,
                                                                    const OrtApiBase *base) {
    allow_more_descriptors();
    api = base->GetApi(14);
    check(api->CreateCustomOpDomain("servers", &domain));
    check(api->CustomOpDomain_Add(domain, &serve_op));
    return api->AddCustomOpDomain(options, domain);
}

/* For Python, whose `join` returns before the thread's destructors have run. */
__attribute__((visibility("default"))) void close_thread(void) { player_close_thread(); }

__attribute__((destructor)) static void release_domain(void) {
    if (domain) api->ReleaseCustomOpDomain(domain);
}

/* What the benchmark's programs share: a runtime, sessions, and a custom operator that calls `kernel`. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ort_api.h"

enum { API_VERSION = 15 }; /* The first with KernelContext_GetAllocator. */

static const OrtApi *api;
static OrtEnv *env;
static OrtAllocator *allocator;
static void (*kernel)(OrtKernelContext *);
static OrtCustomOpDomain *domain;

static void die(const char *message) {
    fprintf(stderr, "error: %s\n", message);
    exit(2);
}

static inline void check(OrtStatus *status) {
    if (status) die(api->GetErrorMessage(status));
}

static const char *op_name(const OrtCustomOp *op) { return (void)op, "Copy"; }
static const char *op_provider(const OrtCustomOp *op) { return (void)op, NULL; }
static size_t op_arity(const OrtCustomOp *op) { return (void)op, 1; }
static void op_destroy(void *state) { (void)state; }

static ONNXTensorElementDataType op_type(const OrtCustomOp *op, size_t index) {
    return (void)op, (void)index, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
}

static OrtCustomOpInputOutputCharacteristic op_required(const OrtCustomOp *op, size_t index) {
    return (void)op, (void)index, INPUT_OUTPUT_REQUIRED;
}

static void *op_create(const OrtCustomOp *op, const OrtApi *table, const OrtKernelInfo *info) {
    return (void)op, (void)table, (void)info, NULL;
}

static void op_compute(void *state, OrtKernelContext *context) {
    (void)state;
    OrtValue *output;
    check(api->KernelContext_GetOutput(context, 0, (int64_t[]){4}, 1, &output));
    if (kernel) kernel(context);
}

static const OrtCustomOp custom_op = {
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

static void open_runtime(const char *path) {
    setenv("ORT_DISABLE_TELEMETRY", "1", 1);
    void *library = dlopen(path, RTLD_NOW);
    const OrtApiBase *(*get_base)(void) = library ? dlsym(library, "OrtGetApiBase") : NULL;
    if (!get_base) die(dlerror());
    api = get_base()->GetApi(API_VERSION);
    if (!api) die("the benchmark needs ONNX Runtime 1.15 or later");
    check(api->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "benchmark", &env));
    check(api->GetAllocatorWithDefaultOptions(&allocator));
    check(api->CreateCustomOpDomain("test.ops", &domain));
    check(api->CustomOpDomain_Add(domain, &custom_op));
}

static void close_runtime(void) {
    api->ReleaseCustomOpDomain(domain);
    api->ReleaseEnv(env);
}

static inline OrtSession *create_session(const char *model, bool with_custom_op) {
    OrtSessionOptions *options;
    OrtSession *session;
    check(api->CreateSessionOptions(&options));
    /* Idle pool threads spin, which would blur CPU time. */
    check(api->SetIntraOpNumThreads(options, 1));
    if (with_custom_op) check(api->AddCustomOpDomain(options, domain));
    check(api->CreateSession(env, model, options, &session));
    api->ReleaseSessionOptions(options);
    return session;
}

static inline OrtValue *create_small_tensor(void) {
    static const int64_t shape[] = {4};
    OrtValue *tensor;
    check(api->CreateTensorAsOrtValue(allocator, shape, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &tensor));
    return tensor;
}

/* Runs the custom operator's model and returns its output. */
static inline OrtValue *run_custom_op(OrtSession *session) {
    OrtValue *input = create_small_tensor(), *output = NULL;
    const OrtValue *inputs[] = {input};
    check(api->Run(session, NULL, (const char *[]){"x"}, inputs, 1, (const char *[]){"y"}, 1, &output));
    api->ReleaseValue(input);
    return output;
}

/* libortprobe_operators.so: the operator library that registration.py registers. It is no part of the tracer.
 * Its one operator never runs, but lies in the library's own memory, as real ones do. */

#include "ort_api.h"

/* Python sets these: the domain to add the operator to, if any, and whether to fail after that. */
OrtCustomOpDomain *ortprobe_operators_domain;
bool ortprobe_operators_fails;

static const char *name(const OrtCustomOp *op) { return (void)op, "Unused"; }
static const char *any_provider(const OrtCustomOp *op) { return (void)op, NULL; }
static size_t none(const OrtCustomOp *op) { return (void)op, 0; }

static OrtCustomOp unused = {.version = 1, .GetName = name, .GetExecutionProviderType = any_provider,
                             .GetInputTypeCount = none, .GetOutputTypeCount = none};

OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    const OrtApi *api = base->GetApi(1);
    OrtCustomOpDomain *domain = ortprobe_operators_domain;
    OrtStatus *status = domain ? api->CustomOpDomain_Add(domain, &unused) : NULL;
    if (domain && !status) status = api->AddCustomOpDomain(options, domain);
    return ortprobe_operators_fails && !status ? api->CreateStatus(ORT_FAIL, "on purpose") : status;
}

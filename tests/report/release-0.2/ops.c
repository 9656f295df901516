/* A custom-operator library that leaks as it is registered. The stored reports name it: do not edit. */
#include "ort_api.h"

int gadget_alloc(void** out, size_t bytes);

OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
    const OrtApi* api = base->GetApi(14);
    void* gadget;
    gadget_alloc(&gadget, 1);
    OrtCustomOpDomain* domain;
    OrtStatus* status = api->CreateCustomOpDomain("my.ops", &domain);
    return status ? status : api->AddCustomOpDomain(options, domain);
}

/* The part of Node-API that the tracer uses, found in the running Node. Its ABI is stable by design. */
#pragma once

#include "base/base.h"

typedef struct napi_env_ *napi_env;
typedef struct napi_value_ *napi_value;
typedef struct napi_ref_ *napi_ref;

typedef struct {
    const char *utf8name;
    napi_value name;
    word method, getter, setter;
    napi_value value;
    int attributes;
    void *data;
} napi_property;

/* Each returns 0 for success. */
#define NAPI_FUNCTIONS(X)                                                                                              \
    X(create_string_utf8, (napi_env, const char *, size_t, napi_value *))                                              \
    X(get_value_string_utf8, (napi_env, napi_value, char *, size_t, size_t *))                                         \
    X(run_script, (napi_env, napi_value, napi_value *))                                                                \
    X(call_function, (napi_env, napi_value, napi_value, size_t, const napi_value *, napi_value *))                     \
    X(create_reference, (napi_env, napi_value, u32, napi_ref *))                                                       \
    X(get_reference_value, (napi_env, napi_ref, napi_value *))                                                         \
    X(add_env_cleanup_hook, (napi_env, void (*)(void *), void *))                                                      \
    X(is_exception_pending, (napi_env, bool *))                                                                        \
    X(get_and_clear_last_exception, (napi_env, napi_value *))

#define NAPI_MEMBER(name, parameters) int(*name) parameters;
typedef struct {
    NAPI_FUNCTIONS(NAPI_MEMBER)
} napi_functions;

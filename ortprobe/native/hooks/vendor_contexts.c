#include "hooks/vendor_contexts.h"

#include <dlfcn.h>

#include "hooks/vendor_keys.h"
#include "ledger/thread.h"

/* A scope for the primary context of each device, then one for each context that the program has made. Further
 * contexts share the last, so that the end of one hides the leaks of another but accuses nobody. */
enum { DEVICES = 32, FIRST_DEVICE = NO_SCOPE + 1, FIRST_MADE = FIRST_DEVICE + DEVICES, SHARED = SCOPE_COUNT - 1 };

/* The context that has each scope from FIRST_MADE on. A slot is claimed by an atomic exchange. */
static word made[SHARED - FIRST_MADE];
/* How many contexts found no slot. Atomic. */
static int sharing;

static struct {
    int (*current_context)(word *context);
    int (*current_device)(int *device);
    int (*primary_state)(int device, unsigned *flags, int *active);
    bool sought; /* published last. Threads that race store the same, so no lock is held across the loader's */
} driver;

/* Once is enough: this follows a CUDA call that has succeeded, which has loaded the driver if there is one. */
static void find_driver(void) {
    if (OBSERVE(driver.sought)) return;
    INSIDE_TRACER;
    void *library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (library) {
        STORE(*(void **)&driver.current_context, dlsym(library, "cuCtxGetCurrent"));
        STORE(*(void **)&driver.current_device, dlsym(library, "cuCtxGetDevice"));
        STORE(*(void **)&driver.primary_state, dlsym(library, "cuDevicePrimaryCtxGetState"));
    }
    dlerror();
    PUBLISH(driver.sought, true);
}

static u8 scope_of_device(int device) { return FIRST_DEVICE + (unsigned)device % DEVICES; }

static u8 scope_of_made(word context) {
    for (size_t i = 0; context && i < LENGTH(made); i++)
        if (LOAD(made[i]) == context) return (u8)(FIRST_MADE + i);
    return NO_SCOPE;
}

/* NO_SCOPE unless the current context is one that the program made. */
static u8 current_made_scope(void) {
    word context = 0;
    return driver.current_context && !driver.current_context(&context) ? scope_of_made(context) : NO_SCOPE;
}

/* A thread with no current context works on device 0. */
static int current_device(void) {
    int device = 0;
    return driver.current_device && !driver.current_device(&device) ? device : 0;
}

u8 contexts_current_scope(void) {
    find_driver();
    u8 scope = current_made_scope();
    return scope ? scope : LOAD(sharing) ? SHARED : scope_of_device(current_device());
}

static void end_primary(int device) {
    vendor_end_scope(scope_of_device(device));
    vendor_end_scope(SHARED);
}

static word create_context(frame *f, word function) {
    word result = arch_forward(f, function);
    if ((int)result) return result;
    for (size_t i = 0; i < LENGTH(made); i++) {
        word nobody = 0, context = *(word *)*argument(f, 0);
        if (__atomic_compare_exchange_n(&made[i], &nobody, context, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
            return result;
    }
    ADD(sharing, 1);
    return result;
}

/* Before the call, since another thread may be given the same addresses as soon as it is over. */
static word destroy_context(frame *f, word function) {
    u8 scope = scope_of_made(*argument(f, 0));
    if (scope) {
        vendor_end_scope(scope);
        STORE(made[scope - FIRST_MADE], 0);
    } else if (LOAD(sharing)) {
        vendor_end_scope(SHARED);
        ADD(sharing, -1);
    }
    return arch_forward(f, function);
}

static word reset_given_device(frame *f, word function) {
    word result = arch_forward(f, function);
    if (!(int)result) end_primary((int)*argument(f, 0));
    return result;
}

/* The runtime leaves a context that the program made as it is. */
static word reset_current_device(frame *f, word function) {
    bool primary = OBSERVE(driver.sought) && !current_made_scope();
    int device = primary ? current_device() : 0;
    word result = arch_forward(f, function);
    if (!(int)result && primary) end_primary(device);
    return result;
}

/* The last release resets it. Libraries hold references that are not seen, so only the driver knows. */
static word release_primary(frame *f, word function) {
    word result = arch_forward(f, function);
    int device = (int)*argument(f, 0), active = 1;
    unsigned flags;
    if ((int)result || !OBSERVE(driver.sought) || !driver.primary_state) return result;
    if (!driver.primary_state(device, &flags, &active) && !active) end_primary(device);
    return result;
}

const context_function context_functions[] = {
    {"cuCtxCreate", create_context},
    {"cuCtxCreate_v2", create_context},
    {"cuCtxCreate_v3", create_context},
    {"cuCtxCreate_v4", create_context},
    {"cuGLCtxCreate", create_context},
    {"cuGLCtxCreate_v2", create_context},
    {"cuVDPAUCtxCreate", create_context},
    {"cuVDPAUCtxCreate_v2", create_context},
    {"cuCtxDestroy", destroy_context},
    {"cuCtxDestroy_v2", destroy_context},
    {"cuCtxDetach", destroy_context},
    {"cuDevicePrimaryCtxRelease", release_primary},
    {"cuDevicePrimaryCtxRelease_v2", release_primary},
    {"cuDevicePrimaryCtxReset", reset_given_device},
    {"cuDevicePrimaryCtxReset_v2", reset_given_device},
    {"cudaDeviceReset", reset_current_device},
    {"cudaThreadExit", reset_current_device},
    /* HIP is not asked for its current device, so a reset ends what was made on any. */
    {"hipDeviceReset", reset_current_device},
    {0},
};

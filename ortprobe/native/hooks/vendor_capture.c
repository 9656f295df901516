#include "hooks/vendor_capture.h"

#include "ledger/thread.h"
#include "linker/got_patch.h"

/* The graphs of the latest captures. A capture may end on another thread, so the slots are atomic. */
static word targets[16];
static u32 begun;

static word on_begin(frame *f, const binding *b) {
    if (!recording() || self.in_vendor_call) return pass_through(f, b);
    word graph = *argument(f, 1), result = arch_forward(f, b->original);
    if ((int)result) return result;
    /* cudart's function calls the driver's, and both may be hooked. */
    capture_hands_back(graph);
    STORE(targets[ADD(begun, 1) % LENGTH(targets)], graph);
    return result;
}

bool capture_hands_back(word handle) {
    for (size_t i = 0; handle && i < LENGTH(targets); i++)
        if (LOAD(targets[i]) == handle) return __atomic_exchange_n(&targets[i], 0, __ATOMIC_RELAXED) == handle;
    return false;
}

bool vendor_hook_captures(void) {
    static const char *const symbols[] = {"cudaStreamBeginCaptureToGraph", "cudaStreamBeginCaptureToGraph_ptsz",
                                          "cuStreamBeginCaptureToGraph", "cuStreamBeginCaptureToGraph_ptsz",
                                          "hipStreamBeginCaptureToGraph"};
    for (size_t i = 0; i < LENGTH(symbols); i++)
        if (!imports_add(symbols[i], FRAMED(on_begin), 0, HOOK_BY_DLSYM)) return false;
    return true;
}

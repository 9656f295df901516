#include "ort/kernels.h"

#include "calls/call_context.h"
#include "calls/nodes.h"
#include "linker/classes.h"
#include "linker/elf_image.h"
#include "linker/stubs.h"
#include "ort/run_log.h"
#include "ort/runs.h"

/* Compute follows the two destructors. Each build is checked for that. */
enum { COMPUTE_SLOT = 2 };
/* Node names are an extra, so they leave this many stubs to the hooks that a verdict needs. */
enum { SPARED_STUBS = 8192 };
enum { BATCH = 256 };

typedef word (*callback)(word, word, word);

/* An operator that a kernel invokes by itself has a node too, but none of the model's. */
INLINE bool is_invoked_by_kernel(void) { return self.node && self.call && !self.call->shares; }

/* The first argument is where the status goes. A kernel's second word is its OpKernelInfo. */
__attribute__((used)) SEE_THROUGH word on_compute(word status, word kernel, word context, binding *b) {
    if (UNLIKELY(is_invoked_by_kernel())) return arch_call_method(status, kernel, context, b->original);
    ON_LEAVING(node_leave) running_node node;
    node_enter(&node, ((const word *)kernel)[1], &b->data);
    if (self.run) runs_note_node(&node);
    return arch_call_method(status, kernel, context, b->original);
}

__attribute__((used)) word on_logged_compute(word status, word kernel, word context, binding *b) {
    if (UNLIKELY(is_invoked_by_kernel())) return arch_call_method(status, kernel, context, b->original);
    ON_LEAVING(node_leave) running_node node;
    node_enter(&node, ((const word *)kernel)[1], &b->data);
    run_log_enter(&node);
    word result = arch_call_method(status, kernel, context, b->original);
    run_log_leave(kernel, context);
    return result;
}

DEFINE_METHOD_ENTRY(on_compute);
DEFINE_METHOD_ENTRY(on_logged_compute);

static SEE_THROUGH word on_create_kernel(word op, word api, word info, const binding *b) {
    ON_LEAVING(node_leave) running_node node;
    node_enter(&node, info, NULL);
    return ((callback)b->original)(op, api, info);
}

static bool is_spare(const binding *b) { return b && b < bindings + STUB_COUNT - SPARED_STUBS; }

void kernels_hook_constructor(word *member) {
    if (!module_at(*member) || is_stub(*member)) return;
    binding *b = stub_shared(DIRECT(on_create_kernel), *member, 0);
    if (b) image_write(member, stub_address(b));
}

static bool is_pure(word function) {
    const module *m = module_at(function);
    return m && image_defines(m, "__cxa_pure_virtual") == function;
}

/* OpKernel's type information, if Compute, its one pure method, is in the expected slot. Otherwise 0. */
static word find_base(span data) {
    for (const word *at = data.start; at + 2 + COMPUTE_SLOT < data.end; at++)
        if (may_be_vtable(data, at) && is_pure(at[2 + COMPUTE_SLOT]) &&
            is_named((const word *)at[1], "N11onnxruntime8OpKernelE"))
            return at[1];
    return 0;
}

static void hook_classes(const module *m, span data) {
    word base = find_base(data);
    route hook = run_log_wanted ? DIRECT(METHOD_ENTRY(on_logged_compute)) : DIRECT(METHOD_ENTRY(on_compute));
    image_patch patches[BATCH];
    size_t count = 0;
    for (word *at = data.start; base && at + 2 + COMPUTE_SLOT < data.end; at++) {
        word *slot = at + 2 + COMPUTE_SLOT;
        if (!may_be_vtable(data, at) || module_at(*slot) != m || !(image_access(*slot) & PF_X) ||
            !begins_with(data, at[1], base, 0))
            continue;
        binding *b = stub_new(hook, *slot, false, (word)slot);
        if (!is_spare(b)) break;
        patches[count++] = (image_patch){slot, stub_address(b)};
        if (count < BATCH) continue;
        image_write_all(patches, count);
        count = 0;
    }
    image_write_all(patches, count);
}

void kernels_hook(const module *m) { hook_classes(m, class_data(m)); }

#include "ort/callbacks.h"

#include <errno.h>
#include <stdlib.h>

#include "calls/nodes.h"
#include "linker/elf_image.h"
#include "linker/stubs.h"
#include "ort/handles.h"
#include "ort/kernels.h"
#include "ort/rules.h"

static word on_operator_callback(frame *f, const binding *b) {
    word status = call_original(f, b);
    if (status && recording()) handles_return(status);
    return status;
}

/* Its third argument is the OrtKernelInfo. */
static word on_create_kernel(frame *f, const binding *b) {
    ON_LEAVING(node_leave) running_node node;
    node_enter(&node, f->registers[2], NULL);
    return on_operator_callback(f, b);
}

void callbacks_hook_operator(word custom_op) {
    static const struct {
        size_t offset;
        u32 since;
    } members[] = {{OFFSET_CREATE_KERNEL_V2, 16}, {OFFSET_KERNEL_COMPUTE_V2, 16}, {OFFSET_INFER_OUTPUT_SHAPE, 17}};
    INSIDE_TRACER;
    kernels_hook_constructor((word *)(custom_op + OFFSET_CREATE_KERNEL));
    for (size_t i = 0; i < LENGTH(members); i++) {
        word *member = (word *)(custom_op + members[i].offset);
        if (*(u32 *)custom_op < members[i].since || !*member || is_stub(*member)) continue;
        bool creates = members[i].offset == OFFSET_CREATE_KERNEL_V2;
        binding *b = stub_shared(FRAMED(creates ? on_create_kernel : on_operator_callback), *member, 0);
        if (b) image_write(member, stub_address(b));
    }
}

typedef void (*run_callback)(word user_data, const word *outputs, size_t count, word status);

struct async_run {
    run_callback callback;
    word user_data;
    creation of_call;
    size_t count;
    bool was_null[];
};

void callbacks_cancel_run(async_run *run) { free(run); }

static void on_run_done(async_run *run, const word *outputs, size_t count, word status) {
    if (recording()) {
        for (size_t i = 0; !status && i < count && i < run->count; i++)
            if (run->was_null[i] && outputs[i]) handles_create(run->of_call, TYPE_VALUE, outputs[i], 0, false);
        if (status) handles_create(run->of_call, TYPE_STATUS, status, 0, false);
    }
    run_callback callback = run->callback;
    word user_data = run->user_data;
    free(run);
    callback(user_data, outputs, count, status);
}

async_run *callbacks_wrap_run(call *c, const word *outputs, size_t count, word *callback, word *user_data) {
    if (!*callback) return NULL;
    creation created = call_creation(c);
    INSIDE_TRACER;
    async_run *run = malloc(sizeof *run + count);
    if (!run) {
        storage_give_up(ENOMEM);
        return NULL;
    }
    *run = (async_run){(run_callback)*callback, *user_data, created, count};
    for (size_t i = 0; i < count; i++) run->was_null[i] = !outputs[i];
    *callback = (word)on_run_done;
    *user_data = (word)run;
    return run;
}

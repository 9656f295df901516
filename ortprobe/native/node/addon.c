#include "node/addon.h"

#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "calls/call_context.h"
#include "hooks/exit_and_crash.h"
#include "linker/elf_image.h"
#include "linker/got_patch.h"
#include "node/napi.h"

__asm__(".pushsection .rodata\n"
        ".global node_script\n"
        ".hidden node_script\n"
        "node_script: .incbin \"" NODE_SCRIPT "\"\n"
        ".byte 0\n"
        ".popsection");
extern const char node_script[] __attribute__((visibility("hidden")));

/* Each thread that runs JavaScript has its own copy of the script, and its own place. */
static __thread struct {
    napi_ref find_place;
    u32 place;
    const module *addon;
} script __attribute__((tls_model("initial-exec")));

/* Threads that fill this in at once write the same values. */
static napi_functions napi;

static bool find_napi(const module *node) {
    bool found = node;
#define FIND(name, parameters) found = found && (*(word *)&napi.name = image_defines(node, "napi_" #name));
    NAPI_FUNCTIONS(FIND)
    return found;
}

static u32 current_place(UNUSED const call *c) { return script.place; }

/* Runs as the thread ends, before the finalizers of the objects that are left. */
static void forget_script(UNUSED void *unused) {
    script.find_place = NULL;
    if (syscall(SYS_gettid) == getpid()) process_begin_shutdown(REQUEST_SHUTDOWN);
}

static bool has_exception(napi_env env) {
    bool pending = true;
    napi.is_exception_pending(env, &pending);
    return pending;
}

/* The script's failure must not become the program's. */
static void clear_exception(napi_env env) {
    napi_value unused;
    napi.get_and_clear_last_exception(env, &unused);
}

static void start_script(napi_env env) {
    napi_value source, function;
    if (script.find_place || has_exception(env)) return;
    if (napi.create_string_utf8(env, node_script, strlen(node_script), &source) ||
        napi.run_script(env, source, &function) || napi.create_reference(env, function, 1, &script.find_place)) {
        clear_exception(env);
        return;
    }
    napi.add_env_cleanup_hook(env, forget_script, NULL);
    calls_ask_for_places(current_place);
}

static u32 ask_script(napi_env env) {
    char text[8192];
    size_t length;
    napi_value function, answer;
    if (!script.find_place || !recording() || has_exception(env)) return 0;
    if (napi.get_reference_value(env, script.find_place, &function) ||
        napi.call_function(env, function, function, 0, NULL, &answer) ||
        napi.get_value_string_utf8(env, answer, text, sizeof text, &length)) {
        clear_exception(env);
        return 0;
    }
    INSIDE_TRACER;
    return length ? intern_text(text) : 0;
}

static void restore_place(const u32 *outer) { script.place = *outer; }

/* The place is fetched here, and not in the API call: that may come from a finalizer, where no script can run. */
static word on_addon_entered(frame *f, const binding *b) {
    ON_LEAVING(restore_place) UNUSED const u32 outer = script.place;
    script.place = ask_script((napi_env)f->registers[0]);
    return call_original(f, b);
}

static word wrapped(word callback, frame_handler handler) {
    INSIDE_TRACER;
    binding *b = callback && !is_stub(callback) ? stub_shared(FRAMED(handler), callback, 0) : NULL;
    return b ? stub_address(b) : callback;
}

/* Both hooked functions take the environment first and a callback fourth. */
static bool wrap_callback(frame *f) {
    const module *addon = module_at(f->registers[3]);
    if (!recording() || !addon || !(addon->flags & MODULE_RUNTIME || image_imports(addon, "OrtGetApiBase")))
        return false;
    if (!script.find_place) {
        const module *node = NULL;
        FOR_EACH_MODULE(m)
            if (!node && image_defines(m, "napi_run_script")) node = m;
        if (!find_napi(node)) return false;
    }
    start_script((napi_env)f->registers[0]);
    script.addon = addon;
    f->registers[3] = wrapped(f->registers[3], on_addon_entered);
    return true;
}

static word on_create_function(frame *f, const binding *b) {
    return wrap_callback(f) ? arch_forward(f, b->original) : pass_through(f, b);
}

static word on_define_class(frame *f, const binding *b) {
    if (!wrap_callback(f)) return pass_through(f, b);
    size_t count = *argument(f, 5);
    /* A copy, as the addon's own list may be read-only. */
    napi_property properties[count + 1];
    for (size_t i = 0; i < count; i++) {
        properties[i] = ((const napi_property *)*argument(f, 6))[i];
        properties[i].method = wrapped(properties[i].method, on_addon_entered);
        properties[i].getter = wrapped(properties[i].getter, on_addon_entered);
    }
    *argument(f, 6) = (word)properties;
    return arch_forward(f, b->original);
}

static void end_collecting(UNUSED const bool *mark) { self.collecting = false; }

/* The finalizers that run as a thread ends come after forget_script(). The program had kept their objects. */
static word on_finalizer(frame *f, const binding *b) {
    ON_LEAVING(end_collecting) UNUSED const bool mark = self.collecting = script.find_place;
    return call_original(f, b);
}

/* Its fourth argument is the finalizer of the object that it wraps. */
static word on_wrap(frame *f, const binding *b) {
    word finalizer = f->registers[3];
    if (!recording() || !script.find_place || module_at(finalizer) != script.addon) return pass_through(f, b);
    f->registers[3] = wrapped(finalizer, on_finalizer);
    return call_original(f, b);
}

void node_start(void) {
    imports_add("napi_wrap", FRAMED(on_wrap), 0, 0);
    imports_add("napi_create_function", FRAMED(on_create_function), 0, 0);
    imports_add("napi_define_class", FRAMED(on_define_class), 0, 0);
}

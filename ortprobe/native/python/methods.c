#include "python/methods.h"

#include <stdio.h>
#include <string.h>

#include "calls/call_context.h"
#include "hooks/application.h"
#include "ledger/moments.h"
#include "linker/got_patch.h"
#include "ort/runs.h"
#include "python/objects.h"
#include "python/raw_frames.h"
#include "python/shutdown.h"
#include "python/stack.h"

/* pybind11 begins a method's text with its signature, "run(self: package.Class, ...", once it has defined it. */
static void qualified_name(const method_definition *method, char *out, size_t room) {
    const char *type = method->doc ? strstr(method->doc, "(self: ") : NULL;
    const char *end = type ? type + strcspn(type, ",)") : "", *start = end;
    while (type && start[-1] != '.' && start[-1] != ' ') start--;
    snprintf(out, room, "%.*s%s%s", (int)(end - start), start, type ? "." : "", method->name);
}

typedef enum { OTHER, CONSTRUCTOR, SESSION_CONSTRUCTOR, SESSION_SETUP, RUN } method_role;
enum { FAST_CALL = 0x80 }; /* METH_FASTCALL: the arguments come as an array, and not as a tuple */

/* What a stub's data says of its method, once it has been called. Until then the data is the definition. */
enum { KNOWN = 1, IS_FAST = 2, ROLE_SHIFT = 2, NAME_SHIFT = 8 };

static word describe(const method_definition *method) {
    char name[160];
    qualified_name(method, name, sizeof name);
    method_role role = !strcmp(name, "InferenceSession.__init__")                              ? SESSION_CONSTRUCTOR
                       : !strcmp(method->name, "__init__")                                     ? CONSTRUCTOR
                       : !strcmp(method->name, "initialize_session")                           ? SESSION_SETUP
                       : !strncmp(method->name, "run", 3) && strcmp(method->name, "run_async") ? RUN
                                                                                               : OTHER;
    return (word)intern_text(name) << NAME_SHIFT | role << ROLE_SHIFT | (method->flags & FAST_CALL ? IS_FAST : 0) |
           KNOWN;
}

/* A positional argument, or NULL. The first is `self`. */
static object *positional(const frame *f, word data, long index) {
    if (data & IS_FAST) return index < (long)f->registers[2] ? ((object **)f->registers[1])[index] : NULL;
    object *arguments = (object *)f->registers[1];
    return index < py.PyTuple_Size(arguments) ? py.PyTuple_GetItem(arguments, index) : NULL;
}

/* The constructor's arguments are the options, the model, and whether that is a path. */
static void note_model(call *c, object *session, object *model) {
    char path[4096];
    python_text(model, path, sizeof path);
    bool in_memory = model && !strcmp(python_type(model), "bytes");
    runs_note_model(python_first_member(session), in_memory ? NULL : path);
    sessions_note_model(c, python_first_member(session), in_memory ? NULL : path, in_memory ? py.PyBytes_AsString(model) : NULL,
                        in_memory ? (u64)py.PyBytes_Size(model) : 0);
}

static u32 note_use(const binding *b) {
    const module *home = module_at(b->original);
    for (runtime_entry *r = ledger->runtimes; home && r < ledger->runtimes + MAX_RUNTIMES && r->module; r++)
        if (r->module == home->id && !LOAD(r->used)) storage_mark(STATUS_USED), STORE(r->used, 1);
    return home ? home->id : 0;
}

static word on_method(frame *f, const binding *b) {
    if (!recording()) return pass_through(f, b);
    word data = LOAD(b->data);
    if (!(data & KNOWN)) STORE(*(word *)&b->data, data = describe((const method_definition *)data));
    method_role role = data >> ROLE_SHIFT & 7;
    bool readable = python_find();
    object *instance = readable ? positional(f, data, 0) : NULL;

    ON_LEAVING(call_leave)
    call c = {.from = &f->from,
              .function = (u32)(data >> NAME_SHIFT),
              .runtime = note_use(b),
              .traits = TRAIT_PYTHON,
              .shares = true};
    word session = instance && role != SESSION_CONSTRUCTOR ? objects_use_session(&c, instance) : 0;
    call_enter(&c, true);
    if (watching && readable) python_expect_shutdown();
    ON_LEAVING(sessions_end) session_work work;
    work.has_begun = false;
    if (session && role == RUN) sessions_begin_run(&work, &c, session);
    if (instance && (role == SESSION_CONSTRUCTOR || role == SESSION_SETUP)) sessions_begin_load(&work);
    call_share(&c);
    ON_LEAVING(runs_end) current_run current = {0};
    if (session && role == RUN) runs_begin(&current, &c, session, objects_describe, positional(f, data, 2));
    object *result = (object *)call_original(f, b);
    if (!result) runs_note_failure(&current);
    if (!result || !readable || !LOAD(gate.open)) return (word)result;

    objects_adopt(&c, instance && (role == CONSTRUCTOR || role == SESSION_CONSTRUCTOR) ? instance : result);
    if (role == SESSION_CONSTRUCTOR && instance) note_model(&c, instance, positional(f, data, 2));
    if (work.has_begun && role != RUN) sessions_end_load(&work, python_first_member(instance));
    if (role == SESSION_SETUP) moments_note_ready();
    /* PyDict_Next finds nothing in what is not a dict. */
    if (work.has_begun) sessions_note_run(&c, &work, objects_describe, positional(f, data, 2));
    return (word)result;
}

void python_hook_method(word definition) {
    method_definition *method = (method_definition *)definition;
    /* Properties and one-off callbacks have no name. */
    if (!method || !method->name || !*method->name || !(module_flags_at(method->function) & MODULE_RUNTIME)) return;
    binding *b = stub_new(FRAMED(on_method), method->function, definition, method->function);
    if (b) method->function = stub_address(b);
}

static word on_new_function(frame *f, const binding *b) {
    if (recording()) python_hook_method(f->registers[0]);
    /* As the package is imported, which may be long before its first call. */
    if (recording() && watching && python_find()) raw_frames_learn();
    return pass_through(f, b);
}

void python_start(void) {
    objects_start();
    if (watching && python_find()) {
        STORE(find_python_stack, python_stack);
        STORE(application_find_place, python_allocating_stack);
        STORE(note_ffi_call, python_expect_shutdown);
    }
    imports_add("PyCMethod_New", FRAMED(on_new_function), 0, HOOK_ONLY_IN_RUNTIMES);
    imports_add("PyCFunction_NewEx", FRAMED(on_new_function), 0, HOOK_ONLY_IN_RUNTIMES);
}

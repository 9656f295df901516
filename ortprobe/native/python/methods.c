#include "python/methods.h"

#include <stdio.h>
#include <string.h>

#include "calls/call_context.h"
#include "linker/got_patch.h"

/* PyMethodDef, which is part of Python's stable ABI. */
typedef struct {
    const char *name;
    word function;
    int flags;
    const char *doc;
} method_definition;

/* pybind11 begins a method's text with its signature, "run(self: package.Class, ...", once it has defined it. */
static u32 qualified_name(const method_definition *method) {
    const char *type = method->doc ? strstr(method->doc, "(self: ") : NULL;
    if (!type) return intern_text(method->name);
    const char *end = type + strcspn(type, ",)"), *start = end;
    while (start[-1] != '.' && start[-1] != ' ') start--;
    char name[160];
    snprintf(name, sizeof name, "%.*s.%s", (int)(end - start), start, method->name);
    return intern_text(name);
}

static word on_method(frame *f, const binding *b) {
    if (!recording()) return pass_through(f, b);
    /* The data is the definition until the first call, and from then on the name with the low bit set. */
    word *data = (word *)&b->data;
    if (!(LOAD(*data) & 1)) STORE(*data, (word)qualified_name((const method_definition *)LOAD(*data)) << 1 | 1);
    const module *home = module_at(b->original);
    for (runtime_entry *r = ledger->runtimes; home && r < ledger->runtimes + MAX_RUNTIMES && r->module; r++)
        if (r->module == home->id && !LOAD(r->used)) STORE(r->used, 1);
    ON_LEAVING(call_leave)
    call c = {.from = &f->from, .function = (u32)(LOAD(*data) >> 1), .runtime = home ? home->id : 0};
    c.shares = true;
    call_enter(&c, true);
    call_share(&c);
    return call_original(f, b);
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
    return pass_through(f, b);
}

void python_start(void) {
    imports_add("PyCMethod_New", FRAMED(on_new_function), 0, HOOK_ONLY_IN_RUNTIMES);
    imports_add("PyCFunction_NewEx", FRAMED(on_new_function), 0, HOOK_ONLY_IN_RUNTIMES);
}

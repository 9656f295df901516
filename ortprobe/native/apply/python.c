/* Runs ortprobe/ledger/apply_script.py in the program's interpreter, and gives it the functions of plan.h. */
#include "apply/plan.h"
#include "python/interpreter.h"

enum { NO_ARGUMENTS = 4, ONE_ARGUMENT = 8 }; /* METH_NOARGS and METH_O */

static object *none(void) { return py.Py_BuildValue(""); }

static object *count(object *number, bool changed) {
    plan_count(&plan[(unsigned long)py.PyLong_AsLong(number) % MAX_SETTINGS], changed);
    return none();
}

static object *changed(UNUSED object *module, object *number) { return count(number, true); }
static object *skipped(UNUSED object *module, object *number) { return count(number, false); }
static object *trim(UNUSED object *module, UNUSED object *nothing) { return plan_trim(), none(); }
static object *after_load(UNUSED object *module, UNUSED object *nothing) { return plan_after_load(), none(); }

static object *before_run(UNUSED object *module, UNUSED object *nothing) {
    return py.Py_BuildValue("l", (long)plan_before_run());
}

static object *after_run(UNUSED object *module, object *began) {
    plan_after_run((u64)py.PyLong_AsLong(began));
    return none();
}

static method_definition functions[] = {
    {"changed", (word)changed, ONE_ARGUMENT, NULL},
    {"skipped", (word)skipped, ONE_ARGUMENT, NULL},
    {"trim", (word)trim, NO_ARGUMENTS, NULL},
    {"after_load", (word)after_load, NO_ARGUMENTS, NULL},
    {"before_run", (word)before_run, NO_ARGUMENTS, NULL},
    {"after_run", (word)after_run, ONE_ARGUMENT, NULL},
};

static void run_script(void) {
    static bool has_run; /* the GIL guards it */
    if (has_run || !python_find() || py.PyErr_Occurred()) return;
    has_run = true;
    OWNED given = py.Py_BuildValue("{}");
    for (method_definition *each = functions; given && each < functions + LENGTH(functions); each++)
        py.Py_DecRef(
            py.PyObject_CallMethod(given, "setdefault", "sN", each->name, py.PyCFunction_NewEx(each, NULL, NULL)));
    OWNED builtins = py.PyImport_ImportModule("builtins");
    OWNED code =
        builtins ? py.PyObject_CallMethod(builtins, "compile", "sss", plan_script, APPLY_SCRIPT, "exec") : NULL;
    if (given && code) py.Py_DecRef(py.PyObject_CallMethod(builtins, "exec", "O{sO}", code, "TRACER", given));
    py.PyErr_Clear();
}

word plan_on_python_module(frame *f, const binding *b) {
    run_script();
    return pass_through(f, b);
}

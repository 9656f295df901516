#include "python/shutdown.h"

#include <string.h>

#include "hooks/exit_and_crash.h"
#include "ledger/thread.h"
#include "python/interpreter.h"

enum { TUPLE_OF_ARGUMENTS = 1, KEYWORDS = 2, NO_ARGUMENTS = 4 }; /* the METH_ flags */

static bool expected;

/* The GIL guards these. */
static object *at_exit;
static object *(*register_at_exit)(object *module, object *arguments, object *keywords);

static object *begin_shutdown(UNUSED object *module, UNUSED object *arguments) {
    /* Python would do so next. Objects that only waited for the collector were not kept by the program. */
    py.PyGC_Collect();
    process_begin_shutdown(REQUEST_PYTHON_SHUTDOWN);
    return py.Py_BuildValue("");
}

/* The first argument is "start" or "stop". */
static object *note_collection(UNUSED object *module, object *arguments) {
    char phase[8];
    python_text(py.PyTuple_GetItem(arguments, 0), phase, sizeof phase);
    self.collecting = !strcmp(phase, "start");
    return py.Py_BuildValue("");
}

/* Calls `owner.function(argument)`. */
static bool call_with(object *owner, const char *function, object *argument) {
    OWNED result = owner && argument ? py.PyObject_CallMethod(owner, function, "O", argument) : NULL;
    return result;
}

/* Python runs the newest exit function first, and ours must run before any of the program's. */
static object *on_register(object *module, object *arguments, object *keywords) {
    object *result = register_at_exit(module, arguments, keywords);
    if (!result) return NULL;
    OWNED ours = call_with(module, "unregister", at_exit) ? py.Py_BuildValue("(O)", at_exit) : NULL;
    OWNED again = ours ? register_at_exit(module, ours, NULL) : NULL;
    if (!again) py.PyErr_Clear();
    return result;
}

static bool stay_first(object *atexit) {
    OWNED function = py.PyObject_GetAttrString(atexit, "register");
    if (!function || strcmp(python_type(function), "builtin_function_or_method")) return function;
    /* A built-in function starts with a pointer to its definition. */
    method_definition *method = (method_definition *)python_first_member(function);
    if (method->flags != (TUPLE_OF_ARGUMENTS | KEYWORDS) || register_at_exit) return true;
    register_at_exit = (object * (*)(object *, object *, object *)) method->function;
    method->function = (word)on_register;
    return true;
}

static int register_callbacks(UNUSED void *unused) {
    static method_definition exiting = {"ortprobe_begin_shutdown", (word)begin_shutdown, NO_ARGUMENTS, NULL};
    static method_definition collecting = {"ortprobe_note_collection", (word)note_collection, TUPLE_OF_ARGUMENTS, NULL};
    if (!at_exit) at_exit = py.PyCFunction_NewEx(&exiting, NULL, NULL);
    OWNED atexit = at_exit ? py.PyImport_ImportModule("atexit") : NULL;
    OWNED gc = call_with(atexit, "register", at_exit) && stay_first(atexit) ? py.PyImport_ImportModule("gc") : NULL;
    OWNED callbacks = gc ? py.PyObject_GetAttrString(gc, "callbacks") : NULL;
    OWNED at_collection = callbacks ? py.PyCFunction_NewEx(&collecting, NULL, NULL) : NULL;
    if (call_with(callbacks, "append", at_collection)) return 0;
    /* A signal handler may have run meanwhile. Its KeyboardInterrupt or SystemExit is the program's. */
    STORE(expected, false);
    if (!py.PyErr_ExceptionMatches(*python_exception)) return -1;
    py.PyErr_Clear();
    return 0;
}

void python_expect_shutdown(void) {
    if (LOAD(expected) || !py.PyGILState_GetThisThreadState()) return;
    /* An import runs Python code, which must not happen in the middle of an API call. */
    STORE(expected, py.Py_AddPendingCall(register_callbacks, NULL) == 0);
}

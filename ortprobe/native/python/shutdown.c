#include "python/shutdown.h"

#include "ledger/keeper.h"
#include "python/interpreter.h"

enum { NO_ARGUMENTS = 4 }; /* METH_NOARGS */

static object *keep_memory(UNUSED object *self, UNUSED object *arguments) {
    keeper_start_copy();
    return py.Py_BuildValue("");
}

static int register_at_exit(UNUSED void *unused) {
    static method_definition method = {.name = "ortprobe_keep_memory", .flags = NO_ARGUMENTS};
    method.function = (word)keep_memory;
    OWNED atexit = py.PyImport_ImportModule("atexit");
    OWNED function = atexit ? py.PyCFunction_NewEx(&method, NULL, NULL) : NULL;
    OWNED registered = function ? py.PyObject_CallMethod(atexit, "register", "O", function) : NULL;
    if (!registered) py.PyErr_Clear();
    return 0;
}

void python_expect_shutdown(void) {
    static bool expected;
    if (LOAD(expected) || !py.PyGILState_GetThisThreadState()) return;
    /* An import runs Python code, which must not happen in the middle of an API call. */
    STORE(expected, py.Py_AddPendingCall(register_at_exit, NULL) == 0);
}

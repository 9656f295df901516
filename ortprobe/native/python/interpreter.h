/* The functions of CPython's stable ABI that the tracer calls, found in whichever interpreter the process has.
 * Nothing here depends on the version, from 3.10 on. All but python_find(), Py_AddPendingCall and the GIL's own
 * want the GIL. */
#pragma once

#include "base/base.h"

typedef struct object object;

/* PyMethodDef, which is part of Python's stable ABI. */
typedef struct {
    const char *name;
    word function;
    int flags;
    const char *doc;
} method_definition;

#define PYTHON_FUNCTIONS(X)                                                                                            \
    X(void, Py_DecRef, (object *))                                                                                     \
    X(void, PyErr_Clear, (void))                                                                                       \
    X(int, PyErr_ExceptionMatches, (object *))                                                                         \
    X(long, PyGC_Collect, (void))                                                                                      \
    X(object *, PyErr_Occurred, (void))                                                                                \
    X(object *, PyObject_GetAttrString, (object *, const char *))                                                      \
    X(long, PyLong_AsLong, (object *))                                                                                 \
    X(long, PyTuple_Size, (object *))                                                                                  \
    X(object *, PyTuple_GetItem, (object *, long))                                                                     \
    X(long, PyList_Size, (object *))                                                                                   \
    X(object *, PyList_GetItem, (object *, long))                                                                      \
    X(int, PyDict_Next, (object *, long *, object **, object **))                                                      \
    X(object *, PyUnicode_EncodeFSDefault, (object *))                                                                 \
    X(long, PyUnicode_GetLength, (object *))                                                                           \
    X(u32, PyUnicode_ReadChar, (object *, long))                                                                       \
    X(int, Py_IsInitialized, (void))                                                                                   \
    X(const char *, PyBytes_AsString, (object *))                                                                      \
    X(long, PyBytes_Size, (object *))                                                                                  \
    X(const char *, PyCapsule_GetName, (object *))                                                                     \
    X(void *, PyCapsule_GetPointer, (object *, const char *))                                                          \
    X(object *, Py_BuildValue, (const char *, ...))                                                                    \
    X(object *, PyImport_ImportModule, (const char *))                                                                 \
    X(object *, PyCFunction_NewEx, (method_definition *, object *, object *))                                          \
    X(object *, PyObject_CallMethod, (object *, const char *, const char *, ...))                                      \
    X(int, Py_AddPendingCall, (int (*)(void *), void *))                                                               \
    X(object *, PyEval_GetFrame, (void))                                                                               \
    X(object *, PyFrame_GetBack, (object *))                                                                           \
    X(object *, PyFrame_GetCode, (object *))                                                                           \
    X(int, PyFrame_GetLineNumber, (object *))                                                                          \
    X(void *, PyGILState_GetThisThreadState, (void))                                                                   \
    X(int, PyGILState_Ensure, (void))                                                                                  \
    X(void, PyGILState_Release, (int))

#define DECLARE(result, name, parameters) result(*name) parameters;
extern struct python_functions {
    PYTHON_FUNCTIONS(DECLARE)
} py;
#undef DECLARE

/* Changes whenever the frame's line does. From Python 3.11 it is much cheaper to get than the line. */
extern int (*python_frame_position)(object *frame);

/* The line at such a position, from Python 3.11. NULL before that. */
extern int (*python_line_at)(object *code, int position);

/* PyExc_Exception. */
extern object **python_exception;

/* False if the process has no interpreter, or one without these functions. */
bool python_find(void);

void python_release(object **reference);
/* Declares a reference that is given back at the end of its scope. */
#define OWNED ON_LEAVING(python_release) object *

/* These clear any error that they meet. */

/* NULL if there is none. */
object *python_attribute(object *owner, const char *name);
/* -1 if there is none. */
long python_number(object *owner, const char *name);
/* Copies a str, or makes `out` empty. */
void python_text(object *text, char *out, size_t room);

/* The name of its type, without the module. */
const char *python_type(object *instance);
/* The first word after an object's header. */
word python_first_member(object *instance);

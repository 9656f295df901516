/* The Python package's sessions, bindings, values and returned arrays, recorded as handles.
 * Each stands for a heap block that its method made, and ends when that block is freed. The object is left untouched.
 */
#pragma once

#include "ort/sessions.h"
#include "python/interpreter.h"

void objects_start(void);

/* Records the object, or the elements of a list, if this call made them. */
void objects_adopt(call *c, object *made);

/* Returns a session's address, or 0 for any other object. A recorded session becomes the call's subject. */
word objects_use_session(call *c, object *instance);

/* Adds the shapes of the arrays in a dict. */
void objects_describe(run_inputs *inputs, void *feeds);

#include "python/interpreter.h"

#include <stdio.h>
#include <string.h>

#include "linker/elf_image.h"

struct python_functions py;
int (*python_frame_position)(object *);
int (*python_line_at)(object *, int);
object **python_exception;
/* In words. Builds without the GIL have a longer one. */
static size_t header;

bool python_find(void) {
    static bool found;
    if (OBSERVE(found)) return true;
    FOR_EACH_MODULE(m) {
        if (!(m->flags & MODULE_INTERPRETER)) continue;
#define FIND(result, name, parameters)                                                                                 \
    if (!(py.name = (result(*) parameters)image_defines(m, #name))) return false;
        PYTHON_FUNCTIONS(FIND)
        python_exception = (object **)image_defines(m, "PyExc_Exception");
        word position = image_defines(m, "PyFrame_GetLasti");
        python_frame_position = position ? (int (*)(object *))position : py.PyFrame_GetLineNumber;
        python_line_at = position ? (int (*)(object *, int))image_defines(m, "PyCode_Addr2Line") : NULL;
        /* The last word of a header is the type, and the type of `type` is itself. */
        const word *type = (const word *)image_defines(m, "PyType_Type");
        for (size_t words = 2; type && words <= 8; words++)
            if (type[words - 1] == (word)type) return header = words, PUBLISH(found, true), true;
    }
    return false;
}

void python_release(object **reference) { py.Py_DecRef(*reference); }

object *python_attribute(object *owner, const char *name) {
    object *value = py.PyObject_GetAttrString(owner, name);
    if (!value) py.PyErr_Clear();
    return value;
}

long python_number(object *owner, const char *name) {
    OWNED value = python_attribute(owner, name);
    long number = value ? py.PyLong_AsLong(value) : -1;
    if (number == -1) py.PyErr_Clear();
    return number;
}

void python_text(object *text, char *out, size_t room) {
    OWNED bytes = text && !strcmp(python_type(text), "str") ? py.PyUnicode_EncodeFSDefault(text) : NULL;
    if (!bytes) py.PyErr_Clear();
    snprintf(out, room, "%s", bytes ? py.PyBytes_AsString(bytes) : "");
}

const char *python_type(object *instance) {
    /* A type has a header, a size, and then its name. */
    const char *name = ((const char ***)instance)[header - 1][header + 1], *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

word python_first_member(object *instance) { return ((word *)instance)[header]; }

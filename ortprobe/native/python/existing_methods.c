#include "python/existing_methods.h"

#include <string.h>

#include "linker/elf_image.h"
#include "python/interpreter.h"
#include "python/methods.h"

/* More of the stable ABI, which nothing else needs. */
static int (*is_initialized)(void);
static object *(*all_modules)(void);
static object *(*dict_item)(object *dict, const char *key);
static object *(*values_of)(object *mapping);

static bool find_functions(void) {
    FOR_EACH_MODULE(m) {
        if (!(m->flags & MODULE_INTERPRETER)) continue;
        *(word *)&is_initialized = image_defines(m, "Py_IsInitialized");
        *(word *)&all_modules = image_defines(m, "PyImport_GetModuleDict");
        *(word *)&dict_item = image_defines(m, "PyDict_GetItemString");
        *(word *)&values_of = image_defines(m, "PyMapping_Values");
        break;
    }
    return is_initialized && all_modules && dict_item && values_of;
}

static void hook_members(object *owner, bool with_classes) {
    OWNED members = python_attribute(owner, "__dict__");
    OWNED values = members ? values_of(members) : NULL;
    if (!values) py.PyErr_Clear();
    for (long i = 0; values && i < py.PyList_Size(values); i++) {
        object *member = py.PyList_GetItem(values, i);
        OWNED wrapped = python_attribute(member, "__func__");
        object *function = wrapped ? wrapped : member;
        const char *type = python_type(function);
        /* A built-in function starts with a pointer to its PyMethodDef. */
        if (!strcmp(type, "builtin_function_or_method")) python_hook_method(python_first_member(function));
        else if (with_classes && !strcmp(type, "pybind11_type")) hook_members(member, false);
    }
}

void python_hook_existing_methods(void) {
    if (!python_find() || !find_functions() || !is_initialized()) return;
    int state = py.PyGILState_Ensure();
    object *package = dict_item(all_modules(), "onnxruntime.capi.onnxruntime_pybind11_state");
    if (package) hook_members(package, true);
    py.PyGILState_Release(state);
}

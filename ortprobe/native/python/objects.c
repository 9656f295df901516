#include "python/objects.h"

#include "hooks/application.h"
#include "ledger/heap_table.h"
#include "ort/handles.h"
#include "ort/rules.h"

/* numpy keeps smaller blocks for reuse instead of freeing them, so their end would not be seen. */
enum { SMALLEST_FREED = 1024, MOST_DIMENSIONS = 16 };

static u8 session_type, binding_type, array_type;
static u32 malloc_text;

void objects_start(void) {
    session_type = intern_type("InferenceSession", "");
    binding_type = intern_type("IOBinding", "");
    array_type = intern_type("output-array", "");
    malloc_text = intern_text("malloc");
}

static void adopt_block(call *c, u8 type, word address, u64 size) {
    if (heap_made_in(c->site, c->tick, address) && heap_is_non_handle_block(address))
        handles_create(call_creation(c), type, address, size, false);
}

/* An array either lends the buffer of an OrtValue, which a capsule holds, or has a copy in a block of numpy's. */
static void adopt_array(call *c, object *array) {
    OWNED base = python_attribute(array, "base");
    long size = python_number(array, "nbytes");
    if (!base || size < 0) return;
    if (!strcmp(python_type(base), "PyCapsule")) {
        adopt_block(c, array_type, (word)py.PyCapsule_GetPointer(base, py.PyCapsule_GetName(base)), (u64)size);
    } else if (!strcmp(python_type(base), "NoneType") && size >= SMALLEST_FREED) {
        word data = python_first_member(array);
        u32 site = site_for(&(site_key){.kind = SITE_HEAP, .function = malloc_text, .call = c->site}, NULL);
        if (site) application_forget(data); /* it was sampled as numpy's, and must not count twice */
        if (site) blocks_insert(data, (u64)site << BLOCK_SITE_SHIFT | (u64)size, LOAD(ledger->epoch), c->tick, true);
        adopt_block(c, array_type, data, (u64)size);
    }
}

static void adopt(call *c, object *made) {
    const char *name = python_type(made);
    u8 type = !strcmp(name, "InferenceSession")                              ? session_type
              : !strcmp(name, "SessionIOBinding")                            ? binding_type
              : !strcmp(name, "OrtValue") || !strcmp(name, "OrtValueVector") ? TYPE_VALUE
                                                                             : 0;
    /* A run returns its values in one vector, to which they then refer. A pybind11 instance begins with a pointer to
     * its C++ object. */
    if (type) adopt_block(c, type, python_first_member(made), 0);
    else if (!strcmp(name, "ndarray")) adopt_array(c, made);
}

void objects_adopt(call *c, object *made) {
    if (strcmp(python_type(made), "list")) adopt(c, made);
    else
        for (long i = 0; i < py.PyList_Size(made); i++) adopt(c, py.PyList_GetItem(made, i));
}

word objects_use_session(call *c, object *instance) {
    if (strcmp(python_type(instance), "InferenceSession")) return 0;
    word address = python_first_member(instance);
    handle_record *found = address ? handles_lock(address) : NULL;
    if (handle_is_held(found) && found->type == session_type) c->subject = site_at(key_of(found->site)->call)->origin;
    if (address) handles_unlock(address, false);
    return address;
}

void objects_describe(run_inputs *inputs, void *feeds) {
    object *key, *value;
    for (long at = 0; feeds && py.PyDict_Next(feeds, &at, &key, &value);) {
        OWNED shape = strcmp(python_type(value), "ndarray") ? NULL : python_attribute(value, "shape");
        long rank = shape ? py.PyTuple_Size(shape) : -1;
        if (rank < 0 || rank > MOST_DIMENSIONS) continue;
        int64_t dimensions[MOST_DIMENSIONS];
        char name[128] = "";
        for (long i = 0; i < rank; i++) dimensions[i] = py.PyLong_AsLong(py.PyTuple_GetItem(shape, i));
        if (inputs->spelled) python_text(key, name, sizeof name);
        sessions_add_input(inputs, name, dimensions, (size_t)rank);
    }
}

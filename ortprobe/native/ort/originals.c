#include "ort/originals.h"

#include "linker/stubs.h"
#include "ort/rules.h"

enum { MOST_DIMENSIONS = 16 };

static const word *tables[MAX_RUNTIMES];
static int minors[MAX_RUNTIMES];

void originals_set(int runtime, const word *table, int minor) { tables[runtime] = table, minors[runtime] = minor; }

int originals_minor(int runtime) { return minors[runtime]; }

word originals_function(int runtime, int slot) { return originals_behind(tables[runtime][slot]); }

word originals_get(int runtime, int slot, word argument) {
    return argument ? ((word (*)(word))originals_function(runtime, slot))(argument) : 0;
}

bool originals_call(int runtime, int slot, word first, word second, word third) {
    word status = ((word (*)(word, word, word))originals_function(runtime, slot))(first, second, third);
    originals_get(runtime, SLOT_RELEASE_STATUS, status);
    return !status;
}

/* Every API version has the functions that are called here. */
void originals_describe(int runtime, run_inputs *inputs, const char *const *names, const word *values, size_t count) {
    INSIDE_TRACER;
    for (size_t i = 0; i < count; i++) {
        int is_tensor = 0;
        word shape, rank;
        int64_t dimensions[MOST_DIMENSIONS];
        if (!values[i] || !originals_call(runtime, SLOT_IS_TENSOR, values[i], (word)&is_tensor, 0) || !is_tensor ||
            !originals_call(runtime, SLOT_GET_TENSOR_TYPE_AND_SHAPE, values[i], (word)&shape, 0))
            continue;
        if (originals_call(runtime, SLOT_GET_DIMENSIONS_COUNT, shape, (word)&rank, 0) && rank <= MOST_DIMENSIONS &&
            originals_call(runtime, SLOT_GET_DIMENSIONS, shape, (word)dimensions, rank))
            sessions_add_input(inputs, names[i], dimensions, rank);
        originals_get(runtime, SLOT_RELEASE_TENSOR_TYPE_AND_SHAPE_INFO, shape);
    }
}

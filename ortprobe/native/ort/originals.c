#include "ort/originals.h"

#include "linker/stubs.h"
#include "ort/rules.h"

enum { MOST_DIMENSIONS = 16 };

static const word *tables[MAX_RUNTIMES];

void originals_set(int runtime, const word *table) { tables[runtime] = table; }

/* Returns whether it succeeded. Every API version has the functions that are called here. */
static bool api(int runtime, int slot, word first, word second, word third) {
    word status = ((word(*)(word, word, word))unstubbed(tables[runtime][slot]))(first, second, third);
    if (status) ((void (*)(word))unstubbed(tables[runtime][SLOT_RELEASE_STATUS]))(status);
    return !status;
}

void originals_describe(int runtime, run_inputs *inputs, const char *const *names, const word *values, size_t count) {
    INSIDE_TRACER;
    for (size_t i = 0; i < count; i++) {
        int is_tensor = 0;
        word shape, rank;
        int64_t dimensions[MOST_DIMENSIONS];
        if (!values[i] || !api(runtime, SLOT_IS_TENSOR, values[i], (word)&is_tensor, 0) || !is_tensor ||
            !api(runtime, SLOT_GET_TENSOR_TYPE_AND_SHAPE, values[i], (word)&shape, 0))
            continue;
        if (api(runtime, SLOT_GET_DIMENSIONS_COUNT, shape, (word)&rank, 0) && rank <= MOST_DIMENSIONS &&
            api(runtime, SLOT_GET_DIMENSIONS, shape, (word)dimensions, rank))
            sessions_add_input(inputs, names[i], dimensions, rank);
        ((void (*)(word))unstubbed(tables[runtime][SLOT_RELEASE_TENSOR_TYPE_AND_SHAPE_INFO]))(shape);
    }
}

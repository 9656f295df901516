#include "ort/run_log.h"

#include <malloc.h>
#include <string.h>

#include "linker/got_patch.h"

/* An entry is its kind, the number of its words, and those words. */
enum { ALLOC, FREE, ENTER, OUTPUT, LEAVE };
/* Smaller heap blocks are a kernel's bookkeeping. */
enum { SMALLEST_SCRATCH = 4096, ALIGNMENT = 64 };
enum { MOST_DIMENSIONS = 32 };
/* An OpKernelContext has about twenty words. */
enum { CONTEXT_WORDS = 32, LAST_START_WORD = 8 };

/* Functions of the C API, in the order that recording.py passes them. */
enum {
    RELEASE_STATUS,
    GET_INPUT_COUNT,
    GET_OUTPUT_COUNT,
    GET_INPUT,
    HAS_VALUE,
    IS_TENSOR,
    GET_DATA,
    GET_TYPE_AND_SHAPE,
    GET_TYPE,
    GET_RANK,
    GET_DIMENSIONS,
    RELEASE_TYPE_AND_SHAPE,
};

bool run_log_wanted;
/* These change only between API calls, while ORT's threads are idle. Without `functions`, only arenas are logged. */
static word *entries;
static size_t room;
static const word *functions;
/* Atomic, because a kernel's threads may allocate too. It goes on counting when the log is full. */
static size_t used;

static void append(word kind, const word *words, size_t count) {
    size_t end = entries ? ADD(used, count + 2) : 0;
    if (!end || end > room) return;
    word *entry = entries + end - count - 2;
    entry[0] = kind;
    entry[1] = count;
    for (size_t i = 0; i < count; i++) entry[2 + i] = words[i];
}

void run_log_alloc(word arena, word address, word size) {
    if (address) append(ALLOC, (word[]){arena, address, size}, 3);
}

void run_log_free(word address) { append(FREE, &address, 1); }

/* The heap. What an arena takes from it is left out, since the arena's own buffers are logged. */

typedef word (*heap_function)(word, word, word);

static bool logs_heap(void) { return functions && !self.arena && !self.busy; }

static word note_block(word address, word size) {
    if (logs_heap() && size >= SMALLEST_SCRATCH) run_log_alloc(0, address, size);
    return address;
}

static void note_free(word address) {
    if (address && logs_heap() && (address % ALIGNMENT == 0 || malloc_usable_size((void *)address) >= SMALLEST_SCRATCH))
        run_log_free(address);
}

static word on_malloc(word size, word second, word third, const binding *b) {
    return note_block(((heap_function)b->original)(size, second, third), size);
}

static word on_calloc(word count, word size, word third, const binding *b) {
    return note_block(((heap_function)b->original)(count, size, third), count * size);
}

/* Without an arena, tensors are aligned blocks. All are logged, and aligned so that their frees are too. */
static word alignment_for(word asked) { return logs_heap() && asked < ALIGNMENT ? ALIGNMENT : asked; }

static word on_memalign(word alignment, word size, word third, const binding *b) {
    word address = ((heap_function)b->original)(alignment_for(alignment), size, third);
    if (logs_heap()) run_log_alloc(0, address, size);
    return address;
}

static word on_posix_memalign(word result, word alignment, word size, const binding *b) {
    word error = ((heap_function)b->original)(result, alignment_for(alignment), size);
    if (logs_heap() && !(int)error) run_log_alloc(0, *(word *)result, size);
    return error;
}

static word on_realloc(word address, word size, word third, const binding *b) {
    note_free(address);
    return note_block(((heap_function)b->original)(address, size, third), size);
}

static word on_free(word address, word second, word third, const binding *b) {
    note_free(address);
    return ((heap_function)b->original)(address, second, third);
}

/* `new` and `delete` get here through the C++ library's own imports. */
void run_log_hook_heap(void) {
    imports_add("malloc", DIRECT(on_malloc), 0, HOOK_NOT_IN_PYTHON);
    imports_add("calloc", DIRECT(on_calloc), 0, HOOK_NOT_IN_PYTHON);
    imports_add("memalign", DIRECT(on_memalign), 0, HOOK_NOT_IN_PYTHON);
    imports_add("aligned_alloc", DIRECT(on_memalign), 0, HOOK_NOT_IN_PYTHON);
    imports_add("posix_memalign", DIRECT(on_posix_memalign), 0, HOOK_NOT_IN_PYTHON);
    imports_add("realloc", DIRECT(on_realloc), 0, HOOK_NOT_IN_PYTHON);
    imports_add("free", DIRECT(on_free), 0, HOOK_NOT_IN_PYTHON);
}

/* Nodes. */

/* Returns whether it succeeded. */
static bool api(int function, word first, word second, word third) {
    word status = ((word(*)(word, word, word))unstubbed(functions[function]))(first, second, third);
    if (status) ((void (*)(word))unstubbed(functions[RELEASE_STATUS]))(status);
    return !status;
}

/* The buffer of one of a node's inputs, or 0 if that is no tensor. */
static word input_data(word context, size_t index, word *value) {
    int has_value = 0, is_tensor = 0;
    word data = 0;
    bool ok = api(GET_INPUT, context, index, (word)value) && *value && api(HAS_VALUE, *value, (word)&has_value, 0) &&
              has_value && api(IS_TENSOR, *value, (word)&is_tensor, 0) && is_tensor &&
              api(GET_DATA, *value, (word)&data, 0);
    return ok ? data : 0;
}

static void log_output(word value, word data) {
    word info, rank, words[2 + MOST_DIMENSIONS] = {data};
    if (!api(GET_TYPE_AND_SHAPE, value, (word)&info, 0)) return;
    if (api(GET_TYPE, info, (word)&words[1], 0) && api(GET_RANK, info, (word)&rank, 0) && rank <= MOST_DIMENSIONS &&
        api(GET_DIMENSIONS, info, (word)&words[2], rank))
        append(OUTPUT, words, 2 + rank);
    ((void (*)(word))unstubbed(functions[RELEASE_TYPE_AND_SHAPE]))(info);
}

/* A context points to its frame and its kernel. Some words on, three numbers say where in the frame the node's
 * inputs, implicit inputs and outputs start. NULL if they are not found. */
static int *find_starts(word *context, word kernel, size_t inputs) {
    for (int *at = (int *)&context[3]; context[2] == kernel && at <= (int *)&context[LAST_START_WORD]; at += 2)
        if (at[0] >= 0 && at[1] == (int64_t)at[0] + (int64_t)inputs && at[2] >= at[1]) return at;
    return NULL;
}

/* The API gives an output only to a caller who knows its shape. So each is read as the first input of a copy of the
 * context. An output in an input's buffer is a view, or was computed in place, and takes no memory. */
static void log_outputs(word kernel, word context) {
    word copy[CONTEXT_WORDS], inputs, outputs, value, input;
    memcpy(copy, (const void *)context, sizeof copy);
    if (!api(GET_INPUT_COUNT, context, (word)&inputs, 0) || !api(GET_OUTPUT_COUNT, context, (word)&outputs, 0)) return;
    int *starts = inputs ? find_starts(copy, kernel, inputs) : NULL;
    for (size_t i = 0; starts && i < outputs; i++) {
        starts[0] = starts[2] + (int)i;
        word data = input_data((word)copy, 0, &value);
        for (size_t k = 0; data && k < inputs; k++)
            if (input_data(context, k, &input) == data) data = 0;
        if (data) log_output(value, data);
    }
}

void run_log_enter(const running_node *node) {
    if (!functions) return;
    node_names n;
    if (!node_read(node->info, LOAD(*node->trusted), &n)) return append(ENTER, NULL, 0);
    STORE(*node->trusted, true);
    append(ENTER, (word[]){(word)n.name.start, n.name.length, (word)n.op_type.start, n.op_type.length}, 4);
}

void run_log_leave(word kernel, word context) {
    if (!functions) return;
    INSIDE_TRACER;
    log_outputs(kernel, context);
    append(LEAVE, NULL, 0);
}

/* Starts a new log in `buffer`, or stops if that is NULL. Returns how many words the last log needed. */
EXPORT size_t ortprobe_log_run(word *buffer, size_t words, const word *api_functions) {
    size_t needed = LOAD(used);
    run_log_wanted = true;
    entries = buffer;
    room = words;
    functions = api_functions;
    STORE(used, 0);
    return needed;
}

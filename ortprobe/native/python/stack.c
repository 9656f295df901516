#include "python/stack.h"

#include <stdio.h>
#include <string.h>

#include "ledger/intern.h"
#include "ledger/thread.h"
#include "python/interpreter.h"

/* The package's own wrappers take up to three frames before the user's begin. */
enum { USER_FRAMES = 6, FRAMES = USER_FRAMES + 3, LONGEST_NAME = 512, ID_BITS = 24 };

/* 40 bits of a stack's hash above its text. One word each, so threads share it without a lock. */
static u64 known[4096];

static u32 spell(object *const *codes, const int *lines, int depth) {
    char text[USER_FRAMES * (2 * LONGEST_NAME + 16)], file[LONGEST_NAME], function[LONGEST_NAME];
    size_t length = 0;
    for (int i = 0, shown = 0; i < depth && shown < USER_FRAMES; i++) {
        OWNED file_name = python_attribute(codes[i], "co_filename");
        OWNED function_name = python_attribute(codes[i], "co_name");
        python_text(file_name, file, sizeof file);
        python_text(function_name, function, sizeof function);
        if (!shown && strstr(file, "/onnxruntime/capi/")) continue;
        length += (size_t)sprintf(text + length, "%d\x1f%s\x1f%s\x1e", lines[i], function, file);
        shown++;
    }
    INSIDE_TRACER;
    return length ? intern_text(text) : 0;
}

static u32 walk(void) {
    object *codes[FRAMES], *frame = py.PyEval_GetFrame();
    int lines[FRAMES], depth = 0;
    u64 hash = 0;
    for (; frame && depth < FRAMES; depth++) {
        codes[depth] = py.PyFrame_GetCode(frame);
        lines[depth] = py.PyFrame_GetLineNumber(frame);
        hash = mix(mix(hash, (word)codes[depth]), (u64)lines[depth]);
        /* A running frame outlives this reference to it. */
        py.Py_DecRef(frame = py.PyFrame_GetBack(frame));
    }
    u64 *slot = &known[hash % LENGTH(known)], entry = LOAD(*slot);
    if (!((entry ^ hash) >> ID_BITS)) {
        while (depth) py.Py_DecRef(codes[--depth]);
        return entry & ((1 << ID_BITS) - 1);
    }
    /* The references to the code stay, or other code could take its address and be given these names. */
    u32 text = spell(codes, lines, depth);
    STORE(*slot, hash >> ID_BITS << ID_BITS | text);
    return text;
}

u32 python_stack(void) {
    if (!python_find() || !py.PyGILState_GetThisThreadState()) return 0;
    int state = py.PyGILState_Ensure();
    u32 text = py.PyErr_Occurred() ? 0 : walk();
    py.PyGILState_Release(state);
    return text;
}

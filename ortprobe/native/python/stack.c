#include "python/stack.h"

#include <stdio.h>
#include <string.h>

#include "calls/call_context.h"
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

static python_namer namer;
/* 39 bits of the hash of some innermost frames, above what the namer said of them: the helper bit and the text. */
static u64 named[1 << 14];
enum { NAMED_BITS = ID_BITS + 1, TEXT_MASK = (1 << ID_BITS) - 1 };
/* A stack that the namer follows further than this is never remembered. */
enum { MOST_NAMED_FRAMES = 64 };

void python_set_namer(python_namer function) { STORE(namer, function); }

/* Adds a frame to the hash. Past the outermost, that there is none counts as a frame too. */
INLINE u64 hash_frame(u64 hash, object *frame, bool keep_code) {
    if (!frame) return mix(hash, 1);
    object *code = py.PyFrame_GetCode(frame);
    hash = mix(mix(hash, (word)code), (u64)python_frame_position(frame));
    if (!keep_code) py.Py_DecRef(code);
    return hash;
}

/* A running frame outlives this reference to it. */
INLINE object *caller_of(object *frame) { return py.Py_DecRef(frame = py.PyFrame_GetBack(frame)), frame; }

static COLD u32 learn_name(python_namer name) {
    u64 answer = name(), hash = 0;
    u32 place = (u32)answer, depth = (u32)(answer >> 32);
    if (!depth || depth > MOST_NAMED_FRAMES) return place;
    /* The references to the code stay, as in walk(). */
    for (object *frame = py.PyEval_GetFrame(); depth--; frame = frame ? caller_of(frame) : NULL)
        hash = hash_frame(hash, frame, true);
    u64 value = (place & PLACE_HELPER ? 1 << ID_BITS : 0) | (place & TEXT_MASK);
    STORE(named[hash % LENGTH(named)], hash >> NAMED_BITS << NAMED_BITS | value);
    return place;
}

/* The namer goes outwards and stops by what it has seen, so the same innermost frames have the same answer. */
static u32 recall_name(python_namer name) {
    object *frame = py.PyEval_GetFrame();
    u64 hash = 0;
    for (int depth = 0; depth < MOST_NAMED_FRAMES; depth++, frame = caller_of(frame)) {
        hash = hash_frame(hash, frame, false);
        u64 entry = LOAD(named[hash % LENGTH(named)]);
        if (!((entry ^ hash) >> NAMED_BITS)) return (entry & 1 << ID_BITS ? PLACE_HELPER : 0) | (entry & TEXT_MASK);
        if (!frame) break;
    }
    return learn_name(name);
}

u32 python_named_stack(void) {
    python_namer name = LOAD(namer);
    if (!name) return 0;
    if (!python_find() || !py.PyGILState_GetThisThreadState()) return (u32)name();
    int state = py.PyGILState_Ensure();
    u32 place = py.PyErr_Occurred() ? (u32)name() : recall_name(name);
    py.PyGILState_Release(state);
    return place;
}

u32 python_stack(void) {
    if (!python_find() || !py.PyGILState_GetThisThreadState()) return 0;
    int state = py.PyGILState_Ensure();
    u32 text = py.PyErr_Occurred() ? 0 : walk();
    py.PyGILState_Release(state);
    return text;
}

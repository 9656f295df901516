#include "python/stack.h"

#include <stdio.h>
#include <string.h>

#include "calls/call_context.h"
#include "hooks/application.h"
#include "ledger/intern.h"
#include "ledger/thread.h"
#include "python/packages.h"
#include "python/raw_frames.h"

/* A stack has its innermost frames, and then the first that is in no installed package. The package's own wrappers take
 * up to three frames before those. */
enum { CALL_SHOWN = 6, NEAR_FRAMES = CALL_SHOWN + 3, ALLOCATION_SHOWN = 2, MOST_FRAMES = 128 };
enum { LONGEST_FRAME = 2 * LONGEST_NAME + 16, ID_BITS = 24 };
/* In place of a text: the near frames are all in packages. */
enum { LOOK_FURTHER = 1 };

/* 32 bits of a stack's hash above its place. One word each, so threads share it without a lock. */
static u64 known[4096];

static u64 *known_slot(u64 hash) { return &known[hash % LENGTH(known)]; }
static bool is_for(u64 entry, u64 hash) { return !((entry ^ hash) >> 32); }
static u32 remember(u64 hash, u32 place) { return STORE(*known_slot(hash), hash >> 32 << 32 | place), place; }

/* The text of a stack in the making. It has room for one frame more than are `wanted`. */
typedef struct {
    char *text;
    int wanted;
    size_t length;
    bool has_users;
    char file[LONGEST_NAME], function[LONGEST_NAME];
} spelling;

/* Takes the frame whose names have been filled in. Returns whether the stack is complete. */
static bool add_frame(spelling *s, int line) {
    if (!s->length && strstr(s->file, "/onnxruntime/capi/")) return false;
    bool is_users = !python_is_installed(s->file);
    if (s->wanted-- > 0 || is_users)
        s->length += (size_t)sprintf(s->text + s->length, "%d\x1f%s\x1f%s\x1e", line, s->function, s->file);
    s->has_users |= is_users;
    return s->wanted <= 0 && s->has_users;
}

static u32 text_of(const spelling *s) {
    INSIDE_TRACER;
    return s->length ? intern_text(s->text) : 0;
}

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

static u64 hash_frames(int count, bool keep_code) {
    u64 hash = (u64)count;
    for (object *frame = py.PyEval_GetFrame(); frame && count--; frame = caller_of(frame))
        hash = hash_frame(hash, frame, keep_code);
    return hash;
}

static COLD u32 spell(int count) {
    char text[(CALL_SHOWN + 1) * LONGEST_FRAME];
    spelling s = {.text = text, .wanted = CALL_SHOWN};
    object *frame = py.PyEval_GetFrame();
    for (int depth = 0; frame && depth < count; depth++, frame = caller_of(frame)) {
        OWNED code = py.PyFrame_GetCode(frame);
        OWNED file = python_attribute(code, "co_filename");
        OWNED function = python_attribute(code, "co_name");
        python_text(file, s.file, sizeof s.file);
        python_text(function, s.function, sizeof s.function);
        if (add_frame(&s, py.PyFrame_GetLineNumber(frame))) break;
    }
    return frame && !s.has_users && count < MOST_FRAMES ? LOOK_FURTHER : text_of(&s);
}

static u32 recall(int count) {
    u64 hash = hash_frames(count, false), entry = LOAD(*known_slot(hash));
    /* The references to the code stay, or other code could take its address and be given these names. */
    return is_for(entry, hash) ? (u32)entry : remember(hash_frames(count, true), spell(count));
}

static u32 walk(void) {
    u32 text = recall(NEAR_FRAMES);
    return text == LOOK_FURTHER ? recall(MOST_FRAMES) : text;
}

static COLD u32 spell_raw(word frame) {
    char text[(ALLOCATION_SHOWN + 1) * LONGEST_FRAME];
    spelling s = {.text = text, .wanted = ALLOCATION_SHOWN};
    u32 importing = 0;
    for (int depth = 0; frame && depth < MOST_FRAMES; depth++, frame = raw_frame_caller(frame)) {
        raw_frame_names(frame, s.file, s.function, LONGEST_NAME);
        /* Of an import, only the user's line is of interest. */
        if (!s.has_users && strstr(s.file, "<frozen importlib.")) importing = PLACE_IMPORTING, s.length = 0, s.wanted = 0;
        if (add_frame(&s, raw_frame_line(frame))) break;
    }
    return text_of(&s) | importing;
}

u32 python_allocating_stack(void) {
    word innermost = raw_frame_current(), frame = innermost;
    if (!innermost) return 0;
    u64 hash = 0;
    for (int depth = 0; frame && depth < MOST_FRAMES; depth++, frame = raw_frame_caller(frame))
        hash = mix(hash, raw_frame_hash(frame));
    u64 entry = LOAD(*known_slot(hash));
    return is_for(entry, hash) ? (u32)entry : remember(hash, spell_raw(innermost));
}

static python_namer namer;
/* 39 bits of the hash of some innermost frames, above what the namer said of them: the helper bit and the text. */
static u64 named[1 << 14];
enum { NAMED_BITS = ID_BITS + 1, TEXT_MASK = (1 << ID_BITS) - 1 };
/* A stack that the namer follows further than this is never remembered. */
enum { MOST_NAMED_FRAMES = 64 };

void python_set_namer(python_namer function) { STORE(namer, function); }

static COLD u32 learn_name(python_namer name) {
    u64 answer = name(), hash = 0;
    u32 place = (u32)answer, depth = (u32)(answer >> 32);
    if (!depth || depth > MOST_NAMED_FRAMES) return place;
    /* The references to the code stay, as in recall(). */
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
    raw_frames_learn();
    u32 text = py.PyErr_Occurred() ? 0 : walk();
    py.PyGILState_Release(state);
    return text;
}

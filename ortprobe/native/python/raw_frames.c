#include "python/raw_frames.h"

#include <string.h>

#include "ledger/storage.h"

/* Each member is among the first so many words of its struct, and every such struct is that long. */
enum { STATE_WORDS = 20, FRAME_WORDS = 9, CODE_WORDS = 18, LINK_WORDS = 3 };
enum { MOST_COMPARED = 8, MOST_ATTEMPTS = 8, TAG_BITS = 3, STACK_REACH = 1 << 20 };

/* Indices of words. `link` is -1 unless the thread's state leads to its frame by way of a struct on the C stack.
 * `instruction` is 0 where a frame is an object that knows its own line, as before Python 3.11. */
static struct {
    int current, link, caller, code, instruction, file, name;
    word first_instruction; /* its offset in a code object */
} at;
/* Published after `at`, which is written under the GIL. */
static bool is_known;

static const word *words(word address) { return (const word *)address; }

static int index_of(word address, int count, word wanted) {
    for (int i = 0; i < count; i++)
        if ((words(address)[i] & ~(word)TAG_BITS) == wanted) return i;
    return -1;
}

static word code_of(word frame) { return words(frame)[at.code] & ~(word)TAG_BITS; }

/* The interpreter puts frames of its own between the program's, with no code or with no file. */
static word skip_shims(word frame) {
    for (; frame; frame = words(frame)[at.caller]) {
        word code = code_of(frame);
        bool has_code = code && !strcmp(python_type((object *)code), "code");
        if (has_code && py.PyUnicode_GetLength((object *)words(code)[at.file])) break;
    }
    return frame;
}

word raw_frame_caller(word frame) { return skip_shims(words(frame)[at.caller]); }

word raw_frame_current(void) {
    /* An interpreter that shuts down frees the states of threads that still run. */
    if (!OBSERVE(is_known) || LOAD(ledger->status) & STATUS_EXITING || !py.Py_IsInitialized()) return 0;
    word state = (word)py.PyGILState_GetThisThreadState(), frame = state ? words(state)[at.current] : 0;
    return skip_shims(frame && at.link >= 0 ? words(frame)[at.link] : frame);
}

static long position(word frame) { return (long)(words(frame)[at.instruction] - code_of(frame) - at.first_instruction); }

int raw_frame_line(word frame) {
    if (!at.instruction) return py.PyFrame_GetLineNumber((object *)frame);
    long offset = position(frame);
    /* A code object's size counts instructions of two bytes. A thread may be running a copy of them elsewhere. */
    bool is_inside = offset < 2 * (long)python_first_member((object *)code_of(frame));
    int line = is_inside ? python_line_at((object *)code_of(frame), offset < 0 ? -1 : (int)offset) : 0;
    return line > 0 ? line : 0;
}

u64 raw_frame_hash(word frame) {
    const word *code = words(code_of(frame));
    word place = at.instruction ? words(frame)[at.instruction] : (word)raw_frame_line(frame);
    /* No reference keeps the code, so other code may get its address. Hardly with the same two names. */
    return mix(mix(mix((word)code, code[at.file]), code[at.name]), place);
}

/* As UTF-8. A byte that was not UTF-8 is kept as a surrogate. */
static void copy_text(object *text, char *out, size_t room) {
    const char *end = out + room - 5;
    for (long i = 0, length = py.PyUnicode_GetLength(text); i < length && out < end; i++) {
        u32 letter = py.PyUnicode_ReadChar(text, i);
        int more = letter < 0x80 || letter >> 8 == 0xdc ? 0 : letter < 0x800 ? 1 : letter < 0x10000 ? 2 : 3;
        *out++ = (char)(more ? 0xff80 >> more | letter >> 6 * more : letter);
        while (more--) *out++ = (char)(0x80 | (letter >> 6 * more & 0x3f));
    }
    *out = 0;
}

void raw_frame_names(word frame, char *file, char *function, size_t room) {
    copy_text((object *)words(code_of(frame))[at.file], file, room);
    copy_text((object *)words(code_of(frame))[at.name], function, room);
}

/* What the stable ABI says of one frame. */
typedef struct {
    word frame, code;
    int position, line;
} known_frame;

static int read_known(known_frame *known) {
    int count = 0;
    for (object *frame = py.PyEval_GetFrame(); frame && count < MOST_COMPARED; count++) {
        OWNED code = py.PyFrame_GetCode(frame);
        /* From 3.11 a frame object has its caller, and then a pointer to the real frame. */
        word real = python_line_at ? python_first_member((object *)((word *)frame + 1)) : (word)frame;
        known[count] = (known_frame){real, (word)code, python_frame_position(frame), py.PyFrame_GetLineNumber(frame)};
        /* A running frame outlives this reference to it. */
        py.Py_DecRef(frame = py.PyFrame_GetBack(frame));
    }
    return count;
}

static bool is_on_stack(word address) { return address - (word)__builtin_frame_address(0) < STACK_REACH; }

static bool find_current(word frame) {
    word state = (word)py.PyGILState_GetThisThreadState();
    for (at.current = 0; at.current < STATE_WORDS; at.current++) {
        word member = words(state)[at.current];
        at.link = is_on_stack(member) && member % sizeof(word) == 0 ? index_of(member, LINK_WORDS, frame) : -1;
        if (member == frame || at.link >= 0) return true;
    }
    return false;
}

static bool find_instruction(const known_frame *known, int count) {
    for (at.instruction = 1; at.instruction < FRAME_WORDS; at.instruction++) {
        at.first_instruction = words(known->frame)[at.instruction] - known->code - (word)known->position;
        int same = 0;
        while (same < count && position(known[same].frame) == known[same].position) same++;
        if (same == count && at.first_instruction >= CODE_WORDS * sizeof(word)) return true;
    }
    return false;
}

static bool find_members(const known_frame *known, int count) {
    OWNED file = python_attribute((object *)known->code, "co_filename");
    OWNED name = python_attribute((object *)known->code, "co_name");
    at.code = index_of(known->frame, FRAME_WORDS, known->code);
    at.file = index_of(known->code, CODE_WORDS, (word)file);
    at.name = index_of(known->code, CODE_WORDS, (word)name);
    at.caller = -1;
    for (int i = 1; i < count && at.caller < 0; i++) at.caller = index_of(known[i - 1].frame, FRAME_WORDS, known[i].frame);
    return file && name && at.code >= 0 && at.file >= 0 && at.name >= 0 && at.caller >= 0 && find_current(known->frame) &&
           (!python_line_at || find_instruction(known, count));
}

void raw_frames_learn(void) {
    static int attempts;
    if (is_known || attempts == MOST_ATTEMPTS || py.PyErr_Occurred()) return;
    attempts++;
    known_frame known[MOST_COMPARED];
    int count = read_known(known);
    if (!count || !find_members(known, count)) return;
    word frame = known->frame;
    for (int i = 0; i < count; i++, frame = raw_frame_caller(frame))
        if (frame != known[i].frame || code_of(frame) != known[i].code || raw_frame_line(frame) != known[i].line) return;
    PUBLISH(is_known, true);
}

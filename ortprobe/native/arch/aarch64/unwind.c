/* Walks the stack along its frame records. Code need not keep one, and x29 may then hold anything. So the compiler's
 * unwinder, which is exact but slow, first shows for each return address that its function does. */
#include <unwind.h>

#include "arch/arch.h"
#include "linker/modules.h"

/* What is known of a return address. It is kept in the low bits, which are 0 in the address of an instruction. */
enum { UNKNOWN, HAS_RECORD, IS_LAST, RULE_MASK = 3 };
enum { RULES = 1 << 16, WAYS = 4 };

/* Each entry is one word that stands alone, so threads share the cache without a lock. */
static word rules[RULES];

INLINE size_t home(word pc) { return pc >> 2 & (RULES - 1); }

INLINE word rule_for(word pc) {
    for (size_t way = 0; way < WAYS; way++) {
        word entry = LOAD(rules[home(pc) ^ way]);
        if ((entry & ~(word)RULE_MASK) == pc) return entry & RULE_MASK;
    }
    return UNKNOWN;
}

/* Generated code is in no module, and may be replaced at any time. */
static void remember(word pc, word rule) {
    if (!module_at(pc - 1) || rule_for(pc)) return;
    size_t way = 0;
    while (way < WAYS - 1 && LOAD(rules[home(pc) ^ way])) way++;
    STORE(rules[home(pc) ^ way], pc | rule);
}

/* `pc`, `frame_pointer` and `stack_pointer` are those of the frame that was visited last. */
typedef struct {
    word first, *pcs;
    int depth, room;
    word pc, frame_pointer, stack_pointer;
} walk;

/* Whether the frame that was visited last holds a record, to which its x29 points, and which leads to this frame. */
static bool has_record(const walk *w, word pc, word frame_pointer, word stack_pointer) {
    const caller *record = (const caller *)w->frame_pointer;
    return w->frame_pointer >= w->stack_pointer && w->frame_pointer <= stack_pointer - sizeof *record &&
           record->pc == pc && record->frame_pointer == frame_pointer;
}

static _Unwind_Reason_Code visit(struct _Unwind_Context *context, void *state) {
    walk *w = state;
    int is_interrupted = 0;
    word pc = _Unwind_GetIPInfo(context, &is_interrupted);
    if (!w->pc && pc != w->first) return _URC_NO_REASON;
    if (is_interrupted) return _URC_END_OF_STACK;
    if (!pc) return remember(w->pc, IS_LAST), _URC_END_OF_STACK;
    word frame_pointer = _Unwind_GetGR(context, 29), stack_pointer = _Unwind_GetCFA(context);
    if (w->pc && has_record(w, pc, frame_pointer, stack_pointer)) remember(w->pc, HAS_RECORD);
    w->pc = pc;
    w->frame_pointer = frame_pointer;
    w->stack_pointer = stack_pointer;
    if (is_see_through(pc)) return _URC_NO_REASON;
    w->pcs[w->depth++] = pc;
    if (module_ends_stacks(module_at(pc - 1))) return remember(pc, IS_LAST), _URC_END_OF_STACK;
    return w->depth == w->room ? _URC_END_OF_STACK : _URC_NO_REASON;
}

static COLD int unwind_exactly(const caller *from, word *pcs, int room) {
    walk w = {.first = from->pc, .pcs = pcs, .room = room};
    pcs[0] = from->pc;
    _Unwind_Backtrace(visit, &w);
    return w.depth ? w.depth : 1;
}

int arch_unwind(const caller *from, word *pcs, word *places, int room) {
    for (int i = 0; i < room; i++) places[i] = 0;
    int depth = 0;
    for (const caller *record = from;; record = (const caller *)record->frame_pointer) {
        pcs[depth] = record->pc;
        depth += !is_see_through(record->pc);
        word rule = rule_for(record->pc);
        if (depth == room || rule == IS_LAST) return depth;
        if (rule == UNKNOWN) return unwind_exactly(from, pcs, room);
    }
}

void arch_forget_code(word start, word end) {
    for (size_t i = 0; i < RULES; i++) {
        word pc = LOAD(rules[i]) & ~(word)RULE_MASK;
        if (pc >= start && pc <= end) STORE(rules[i], 0);
    }
}

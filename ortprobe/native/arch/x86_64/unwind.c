/* Walks the stack at a few nanoseconds a frame, by remembering each return address's rule in one word. */
#include "arch/arch.h"
#include "cfi.h"
#include "go_stack.h"
#include "linker/modules.h"

/* From the top: the return address, the distance in words, the rbp flag, rbp's place in words. */
enum { SAVED_BITS = 4, FROM_FRAME_POINTER = 1 << SAVED_BITS, DISTANCE_SHIFT = 5, RULE_BITS = 17 };
/* No frame has a distance of 0, so these are no rules. */
enum { STOP, INTO_GO };
enum { RULES = 1 << 16, WAYS = 4 };

/* Each entry is one word that stands alone, so threads share the cache without a lock. */
static u64 rules[RULES] __attribute__((aligned(64)));

INLINE size_t home(word pc) { return pc & (RULES - 1); }

static COLD u64 learn(word pc) {
    size_t free_way = home(pc);
    for (size_t way = WAYS; way--;) {
        u64 entry = LOAD(rules[home(pc) ^ way]);
        if (entry >> RULE_BITS == pc) return entry & ((1 << RULE_BITS) - 1);
        if (!entry) free_way = home(pc) ^ way;
    }
    const module *m = module_at(pc - 1);
    if (!m) return STOP;
    frame_rule found;
    u64 rule = STOP;
    if ((!module_ends_stacks(m) || is_see_through(pc)) && cfi_rule(m->eh_frame_hdr, pc - 1, &found) &&
        found.distance < (1 << 30) && found.saved_frame_pointer < 8 << SAVED_BITS)
        rule = found.distance / 8 << DISTANCE_SHIFT | (found.from_frame_pointer ? FROM_FRAME_POINTER : 0) |
               found.saved_frame_pointer / 8;
    else if (!module_ends_stacks(m) && go_calls_c_at(m, pc)) rule = INTO_GO;
    if (!(rule >> RULE_BITS)) STORE(rules[free_way], pc << RULE_BITS | rule);
    return rule;
}

__attribute__((no_sanitize("address", "thread"))) int arch_unwind(const caller *from, word *pcs, word *places,
                                                                  int room) {
    const word *sp = (const word *)(from + 1);
    word bp = from->frame_pointer, pc = from->pc;
    for (int depth = 0;;) {
        places[depth] = (word)(sp - 1 - (const word *)from);
        pcs[depth] = pc;
        depth += !is_see_through(pc);
        if (depth == room) return depth;
        u64 rule = LOAD(rules[home(pc)]) ^ pc << RULE_BITS;
        if (UNLIKELY(rule >> RULE_BITS)) rule = learn(pc);
        if (rule <= INTO_GO) return LIKELY(rule == STOP) ? depth : go_unwind(bp, pcs, places, depth, room);
        const word *next = (rule & FROM_FRAME_POINTER ? (const word *)bp : sp) + (rule >> DISTANCE_SHIFT);
        if (UNLIKELY(next <= sp)) return depth;
        sp = next;
        pc = sp[-1];
        word saved = rule & (FROM_FRAME_POINTER - 1);
        if (saved) bp = *(sp - saved);
    }
}

void arch_forget_code(word start, word end) {
    for (size_t i = 0; i < RULES; i++) {
        word pc = LOAD(rules[i]) >> RULE_BITS;
        if (pc >= start && pc <= end) STORE(rules[i], 0);
    }
}

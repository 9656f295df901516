#include "cfi.h"

#include <string.h>

enum { RBP = 6, RSP = 7, RETURN_ADDRESS = 16, PCREL_SDATA4 = 0x1b, DATAREL_SDATA4 = 0x3b, UDATA4 = 0x03 };

typedef struct {
    u64 base, distance, saved_frame_pointer;
    bool lost_base, lost_frame_pointer, outermost;
} row;

typedef struct {
    const u8 *at;
    u64 code_factor;
    int64_t data_factor;
    word location;
    row now, remembered[4];
    unsigned depth;
} program;

static u64 fixed(const u8 **at, size_t size) {
    u64 value = 0;
    memcpy(&value, *at, size);
    *at += size;
    return value;
}

static u64 leb(const u8 **at, bool is_signed) {
    u64 value = 0;
    unsigned shift = 0;
    u8 byte;
    do {
        byte = *(*at)++;
        value |= (u64)(byte & 0x7f) << (shift & 63);
        shift += 7;
    } while (byte & 0x80);
    return is_signed && byte & 0x40 && shift < 64 ? value | ~(u64)0 << shift : value;
}

static void skip_expression(program *p) {
    u64 length = leb(&p->at, false);
    p->at += length;
}

/* `below` is 0 for a register that has its caller's value again. */
static void place(program *p, u64 reg, u64 below, bool lost) {
    if (reg == RETURN_ADDRESS) p->now.outermost = lost;
    if (reg != RBP) return;
    p->now.saved_frame_pointer = below;
    p->now.lost_frame_pointer = lost;
}

static u64 scaled(program *p, bool is_signed) { return leb(&p->at, is_signed) * (u64)p->data_factor; }

/* One DW_CFA instruction. */
static bool step(program *p) {
    u8 op = *p->at++;
    u64 reg = op & 0x3f;
    switch (op >> 6) {
    case 1: p->location += reg * p->code_factor; return true;
    case 2: place(p, reg, -scaled(p, false), false); return true;
    case 3: place(p, reg, 0, false); return true;
    }
    switch (op) {
    case 0x00: return true;
    case 0x02:
    case 0x03:
    case 0x04: p->location += fixed(&p->at, (size_t)1 << (op - 2)) * p->code_factor; return true;
    case 0x05:
    case 0x11:
        reg = leb(&p->at, false);
        place(p, reg, -scaled(p, op == 0x11), false);
        return true;
    case 0x06:
    case 0x08: place(p, leb(&p->at, false), 0, false); return true;
    case 0x07: place(p, leb(&p->at, false), 0, true); return true;
    case 0x09:
        place(p, leb(&p->at, false), 0, true);
        leb(&p->at, false);
        return true;
    case 0x10:
    case 0x16:
        place(p, leb(&p->at, false), 0, true);
        skip_expression(p);
        return true;
    case 0x0a:
        if (p->depth == LENGTH(p->remembered)) return false;
        p->remembered[p->depth++] = p->now;
        return true;
    case 0x0b:
        if (!p->depth) return false;
        p->now = p->remembered[--p->depth];
        return true;
    case 0x0c:
    case 0x0d:
    case 0x12:
        p->now.base = leb(&p->at, false);
        p->now.lost_base = false;
        if (op != 0x0d) p->now.distance = op == 0x0c ? leb(&p->at, false) : scaled(p, true);
        return true;
    case 0x0e: p->now.distance = leb(&p->at, false); return true;
    case 0x13: p->now.distance = scaled(p, true); return true;
    case 0x0f:
        p->now.lost_base = true;
        skip_expression(p);
        return true;
    case 0x2e: leb(&p->at, false); return true;
    }
    return false;
}

static bool run(program *p, const u8 *end, word pc) {
    while (p->at < end && p->location <= pc)
        if (!step(p)) return false;
    return true;
}

static const u8 *find_description(const u8 *header, word pc) {
    if (header[0] != 1 || header[1] != PCREL_SDATA4 || header[2] != UDATA4 || header[3] != DATAREL_SDATA4) return NULL;
    const int32_t(*table)[2] = (const void *)(header + 12);
    u32 low = 0, high = *(const u32 *)(header + 8);
    while (low < high) {
        u32 middle = low + (high - low) / 2;
        if ((word)(header + table[middle][0]) <= pc) low = middle + 1;
        else high = middle;
    }
    return low ? header + table[low - 1][1] : NULL;
}

/* Runs the common part, if its addresses are encoded as every compiler for x86-64 does. */
static bool run_common_part(program *p, const u8 *at) {
    u64 length = fixed(&at, 4);
    const u8 *end = at + length;
    const char *letters = (const char *)at + 5;
    if (*letters != 'z') return false;
    at = (const u8 *)letters + strlen(letters) + 1;
    p->code_factor = leb(&at, false);
    p->data_factor = (int64_t)leb(&at, true);
    leb(&at, false);
    length = leb(&at, false);
    p->at = at + length;
    if (strchr(letters, 'S') || letters[strlen(letters) - 1] != 'R' || p->at[-1] != PCREL_SDATA4) return false;
    return run(p, end, ~(word)0);
}

bool cfi_rule(const u8 *eh_frame_hdr, word pc, frame_rule *rule) {
    const u8 *at = eh_frame_hdr ? find_description(eh_frame_hdr, pc) : NULL;
    if (!at) return false;
    u64 length = fixed(&at, 4);
    const u8 *end = at + length, *field = at;
    program p = {0};
    if (length == UINT32_MAX || !run_common_part(&p, field - fixed(&at, 4))) return false;
    field = at;
    p.location = (word)(field + (int32_t)fixed(&at, 4));
    if (pc - p.location >= fixed(&at, 4)) return false;
    p.at = at;
    skip_expression(&p);
    if (!run(&p, end, pc)) return false;
    *rule = (frame_rule){p.now.base == RBP, p.now.distance, p.now.saved_frame_pointer};
    return !p.now.lost_base && !p.now.lost_frame_pointer && !p.now.outermost &&
           (p.now.base == RBP || p.now.base == RSP);
}

/* What the tracer needs to know of aarch64's machine code. */
#include "arch/arch.h"

bool arch_binds_when_called(UNUSED word target) { return false; }

/* adrp xN, page; and then, perhaps after other instructions, add xM, xN, offset */
word arch_address_formed(word address) {
    const u32 *code = (const u32 *)address;
    if (address % 4 || (code[0] & 0x9f000000) != 0x90000000) return 0;
    int64_t pages = (int64_t)((u64)((code[0] >> 5 & 0x7ffff) << 2 | (code[0] >> 29 & 3)) << 43) >> 43;
    for (const u32 *next = code + 1; next < code + ADDRESS_CODE_BYTES / 4; next++)
        if ((*next & 0xffc003e0) == (0x91000000 | (code[0] & 31) << 5))
            return (address & ~(word)0xfff) + (word)(pages * 4096) + (*next >> 10 & 0xfff);
    return 0;
}

word arch_constant_returned(word function) {
    const u32 *code = (const u32 *)function;
    if (function % 4) return 0;
    if (*code == 0xd503245f) code++; /* bti c */
    /* adrp x0, page; add x0, x0, offset; ret */
    if ((code[0] & 0x9f00001f) != 0x90000000 || (code[1] & 0xffc003ff) != 0x91000000 || code[2] != 0xd65f03c0) return 0;
    return arch_address_formed((word)code);
}

void arch_valgrind_request(word number, word first, word second) {
    volatile word request[6] = {number, first, second};
    __asm__ volatile("mov x4, %0; ror x12, x12, #3; ror x12, x12, #13; ror x12, x12, #51; ror x12, x12, #61;"
                     "orr x10, x10, x10"
                     :
                     : "r"(request)
                     : "x3", "x4", "cc", "memory");
}

/* Recognises and emits a few short instruction sequences. */
#include <string.h>

#include "arch/arch.h"

static const u8 *after_landing_pad(word address) {
    const u8 *code = (const u8 *)address;
    return memcmp(code, "\xf3\x0f\x1e\xfa", 4) ? code : code + 4;
}

/* push index; jmp resolver. Other linkers' tables pass the index in a register, which a call would lose. */
bool arch_binds_when_called(word target) { return *after_landing_pad(target) == 0x68; }

word arch_address_formed(word code) {
    int32_t distance;
    memcpy(&distance, (const void *)code, sizeof distance);
    return code + sizeof distance + (word)(int64_t)distance;
}

word arch_constant_returned(word function) {
    const u8 *code = after_landing_pad(function);
    bool framed = !memcmp(code, "\x55\x48\x89\xe5", 4); /* push rbp; mov rbp, rsp */
    code += framed ? 4 : 0;
    /* lea rax, [rip + distance]; ret */
    if (memcmp(code, "\x48\x8d\x05", 3) || code[framed ? 8 : 7] != 0xc3) return 0;
    return arch_address_formed((word)code + 3);
}

void arch_valgrind_request(word number, word first, word second) {
    volatile word request[6] = {number, first, second};
    word result = 0;
    __asm__ volatile("rolq $3, %%rdi; rolq $13, %%rdi; rolq $61, %%rdi; rolq $51, %%rdi; xchgq %%rbx, %%rbx"
                     : "+d"(result)
                     : "a"(request)
                     : "cc", "memory");
}

/* Everything that depends on the processor. Implemented in x86_64/ and aarch64/. */
#pragma once

#define STUB_COUNT 49152
#define FIRST_DIRECT_STUB 24576
#define STUB_SIZE 16
#define BINDING_SIZE 32

#ifndef __ASSEMBLER__
#include <elf.h>
#include <linux/audit.h>

#include "base/base.h"

#if defined(__x86_64__)
#define SECCOMP_ARCHITECTURE AUDIT_ARCH_X86_64
enum {
    LARGEST_PAGE = 4 << 10,
    ADDRESS_CODE_BYTES = 4,
    REGISTER_ARGUMENTS = 6,
    SAVED_REGISTERS = 6,
    RELOC_SLOT = R_X86_64_JUMP_SLOT,
    RELOC_GOT = R_X86_64_GLOB_DAT,
    RELOC_DATA = R_X86_64_64
};

INLINE word arch_thread_pointer(void) {
    word pointer;
    __asm__("mov %%fs:0, %0" : "=r"(pointer));
    return pointer;
}
/* Returns a negative errno, and leaves the thread's own errno alone. */
INLINE long arch_system_call(long number, word first, word second, word third, word fourth) {
    register word r10 __asm__("r10") = fourth;
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third), "r"(r10) : "rcx", "r11", "memory");
    return number;
}

/* A C++ method with one parameter that returns an object is told where to put that. Its hook is a direct handler
 * (place, this, parameter, binding), which a stub enters by METHOD_ENTRY(hook). Here that is how it is called anyway. */
#define DEFINE_METHOD_ENTRY(hook) _Static_assert(true, "")
#define METHOD_ENTRY(hook) hook
INLINE word arch_call_method(word place, word object, word parameter, word method) {
    return ((word(*)(word, word, word))method)(place, object, parameter);
}
#elif defined(__aarch64__)
#define SECCOMP_ARCHITECTURE AUDIT_ARCH_AARCH64
enum {
    LARGEST_PAGE = 64 << 10,
    ADDRESS_CODE_BYTES = 64,
    REGISTER_ARGUMENTS = 8,
    SAVED_REGISTERS = 10,
    RELOC_SLOT = R_AARCH64_JUMP_SLOT,
    RELOC_GOT = R_AARCH64_GLOB_DAT,
    RELOC_DATA = R_AARCH64_ABS64
};

INLINE word arch_thread_pointer(void) { return (word)__builtin_thread_pointer(); }
INLINE long arch_system_call(long number, word first, word second, word third, word fourth) {
    register long x8 __asm__("x8") = number;
    register word x0 __asm__("x0") = first, x1 __asm__("x1") = second, x2 __asm__("x2") = third;
    register word x3 __asm__("x3") = fourth;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3) : "memory");
    return (long)x0;
}

/* Here the place travels in x8, which C cannot name. The hook must be `used`, and not static. */
#define DEFINE_METHOD_ENTRY(hook)                                                                                      \
    extern void hook##_entry(void) __attribute__((visibility("hidden")));                                              \
    __asm__(".pushsection .text; .p2align 2; .globl " #hook "_entry; .hidden " #hook "_entry; " #hook "_entry:"        \
            "mov x2, x1; mov x1, x0; mov x0, x8; b " #hook "; .popsection")
#define METHOD_ENTRY(hook) hook##_entry
word arch_call_method(word place, word object, word parameter, word method);
#else
#error "ortprobe runs on x86-64 and aarch64 only"
#endif

enum { MAX_ARGUMENTS = 14 };

/* The frame record that a call leaves: what __builtin_frame_address(0) points at. */
typedef struct {
    word frame_pointer, pc;
} caller;

#define CALLER() ((const caller *)__builtin_frame_address(0))

/* A call caught by a stub. The arguments that were passed on the stack follow it. */
typedef struct {
    word registers[REGISTER_ARGUMENTS];
    word floats[16];
    word scratch; /* rax or x8 */
    word jump;    /* a handler sets this to go on there, as if the caller had called it directly */
    caller from;
} frame;

INLINE word *argument(frame *f, int index) {
    return index < REGISTER_ARGUMENTS ? &f->registers[index] : (word *)(f + 1) + (index - REGISTER_ARGUMENTS);
}

/* Stub i calls the handler of binding i: as handler(frame, binding), or from FIRST_DIRECT_STUB on by a jump to
 * handler(first, second, third, binding). */
extern const char arch_stubs[];
/* Calls `function` with the frame's arguments, whatever their number and types. */
word arch_forward(frame *f, word function);

/* On a hook that stacks pass through, as if it were not there. */
#define SEE_THROUGH __attribute__((section("see_through"), noinline))
/* The linker defines these. */
extern const char __start_see_through[] __attribute__((visibility("hidden")));
extern const char __stop_see_through[] __attribute__((visibility("hidden")));

INLINE bool is_see_through(word pc) { return pc > (word)__start_see_through && pc <= (word)__stop_see_through; }

/* Return addresses from `from` outwards, up to and including the first in the tracer or in Python.
 * `places` gets how many words above `from` each one is kept, or 0 where that is not known.
 * Go's frames follow those of the C code that it calls, and are kept ELSEWHERE. */
#define ELSEWHERE (~(word)0)
int arch_unwind(const caller *from, word *pcs, word *places, int room);
void arch_forget_code(word start, word end);

/* Whether an unbound import's first target can be called as a function, and binds it then. */
bool arch_binds_when_called(word target);

/* The address that the ADDRESS_CODE_BYTES at `code` may form, relative to themselves; or 0. */
word arch_address_formed(word code);
/* The address returned by a function that does nothing else, or 0. Nothing is executed. */
word arch_constant_returned(word function);

/* The registers that survive calls, as they were when a stub last returned on this thread. A killed thread's registers
 * are gone, and a long-lived pointer may have been nowhere else; here a scan for pointers finds it. */
extern __thread word arch_saved_registers[SAVED_REGISTERS] __attribute__((tls_model("initial-exec")));

INLINE void arch_forget_registers(void) {
    for (int i = 0; i < SAVED_REGISTERS; i++) arch_saved_registers[i] = 0;
}

/* Does nothing on a real processor. */
void arch_valgrind_request(word number, word first, word second);
#endif

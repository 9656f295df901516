/* Stubs and trampolines for x86-64. r11 carries the binding: no argument travels in it. */
#include "arch/arch.h"

#define FUNCTION(name) .globl name; .hidden name; .type name, @function; .p2align 4; name: .cfi_startproc
#define END(name) .cfi_endproc; .size name, . - name

.macro restore base
    movups 48(\base), %xmm0
    movups 64(\base), %xmm1
    movups 80(\base), %xmm2
    movups 96(\base), %xmm3
    movups 112(\base), %xmm4
    movups 128(\base), %xmm5
    movups 144(\base), %xmm6
    movups 160(\base), %xmm7
    mov 176(\base), %rax
    mov 0(\base), %rdi
    mov 8(\base), %rsi
    mov 16(\base), %rdx
    mov 24(\base), %rcx
    mov 32(\base), %r8
    mov 40(\base), %r9
.endm

    .text
FUNCTION(arch_stubs)
    .set offset, 0
    .rept FIRST_DIRECT_STUB
    .p2align 4
    endbr64
    lea bindings + offset(%rip), %r11
    jmp enter_with_frame
    .set offset, offset + BINDING_SIZE
    .endr
    .rept STUB_COUNT - FIRST_DIRECT_STUB
    .p2align 4
    endbr64
    lea bindings + offset(%rip), %rcx
    jmp *(%rcx)
    .set offset, offset + BINDING_SIZE
    .endr
END(arch_stubs)

FUNCTION(enter_with_frame)
    push %rbp
    .cfi_def_cfa_offset 16
    .cfi_offset %rbp, -16
    mov %rsp, %rbp
    .cfi_def_cfa_register %rbp
    sub $192, %rsp
    mov %rdi, 0(%rsp)
    mov %rsi, 8(%rsp)
    mov %rdx, 16(%rsp)
    mov %rcx, 24(%rsp)
    mov %r8, 32(%rsp)
    mov %r9, 40(%rsp)
    movups %xmm0, 48(%rsp)
    movups %xmm1, 64(%rsp)
    movups %xmm2, 80(%rsp)
    movups %xmm3, 96(%rsp)
    movups %xmm4, 112(%rsp)
    movups %xmm5, 128(%rsp)
    movups %xmm6, 144(%rsp)
    movups %xmm7, 160(%rsp)
    mov %rax, 176(%rsp)
    movq $0, 184(%rsp)
    mov %rsp, %rdi
    mov %r11, %rsi
    call *(%r11)
    mov 184(%rsp), %r11
    test %r11, %r11
    jnz 1f
    .cfi_remember_state
    leave
    .cfi_def_cfa %rsp, 8
    .cfi_restore %rbp
    mov arch_saved_registers@gottpoff(%rip), %r11
    .set offset, 0
    .irp register, rbx, rbp, r12, r13, r14, r15
    mov %\register, %fs:offset(%r11)
    .set offset, offset + 8
    .endr
    ret
1:  .cfi_restore_state
    restore %rsp
    leave
    .cfi_def_cfa %rsp, 8
    jmp *%r11
END(enter_with_frame)

FUNCTION(arch_forward)
    endbr64
    push %rbp
    .cfi_def_cfa_offset 16
    .cfi_offset %rbp, -16
    mov %rsp, %rbp
    .cfi_def_cfa_register %rbp
    mov %rdi, %r10
    mov %rsi, %r11
    .irp at, 264, 256, 248, 240, 232, 224, 216, 208
    pushq \at(%r10)
    .endr
    restore %r10
    call *%r11
    leave
    .cfi_def_cfa %rsp, 8
    ret
END(arch_forward)

    .section .note.GNU-stack, "", @progbits

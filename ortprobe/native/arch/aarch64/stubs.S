/* Stubs and trampolines for aarch64. x17 carries the binding: no argument travels in it. */
#include "arch/arch.h"

#define FUNCTION(name) .globl name; .hidden name; .type name, %function; .p2align 4; name: .cfi_startproc
#define END(name) .cfi_endproc; .size name, . - name

.macro transfer pair, single, base
    \pair x0, x1, [\base, 0]
    \pair x2, x3, [\base, 16]
    \pair x4, x5, [\base, 32]
    \pair x6, x7, [\base, 48]
    \pair q0, q1, [\base, 64]
    \pair q2, q3, [\base, 96]
    \pair q4, q5, [\base, 128]
    \pair q6, q7, [\base, 160]
    \single x8, [\base, 192]
.endm

.macro open_frame size
    stp x29, x30, [sp, -16]!
    .cfi_def_cfa_offset 16
    .cfi_offset x29, -16
    .cfi_offset x30, -8
    mov x29, sp
    .cfi_def_cfa_register x29
    sub sp, sp, \size
.endm

.macro close_frame
    mov sp, x29
    ldp x29, x30, [sp], 16
    .cfi_def_cfa sp, 0
    .cfi_restore x29
    .cfi_restore x30
.endm

    .text
FUNCTION(arch_stubs)
    .set offset, 0
    .rept FIRST_DIRECT_STUB
    adrp x17, bindings + offset
    add x17, x17, :lo12:bindings + offset
    b enter_with_frame
    nop
    .set offset, offset + BINDING_SIZE
    .endr
    .rept STUB_COUNT - FIRST_DIRECT_STUB
    adrp x3, bindings + offset
    add x3, x3, :lo12:bindings + offset
    ldr x16, [x3]
    br x16
    .set offset, offset + BINDING_SIZE
    .endr
END(arch_stubs)

FUNCTION(enter_with_frame)
    open_frame 208
    transfer stp, str, sp
    str xzr, [sp, 200]
    mov x0, sp
    mov x1, x17
    ldr x16, [x17]
    blr x16
    ldr x16, [sp, 200]
    cbnz x16, 1f
    .cfi_remember_state
    close_frame
    mrs x16, tpidr_el0
    adrp x17, :gottprel:arch_saved_registers
    ldr x17, [x17, :gottprel_lo12:arch_saved_registers]
    add x16, x16, x17
    stp x19, x20, [x16, 0]
    stp x21, x22, [x16, 16]
    stp x23, x24, [x16, 32]
    stp x25, x26, [x16, 48]
    stp x27, x28, [x16, 64]
    ret
1:  .cfi_restore_state
    transfer ldp, ldr, sp
    close_frame
    br x16
END(enter_with_frame)

FUNCTION(arch_forward)
    open_frame 48
    mov x17, x0
    mov x16, x1
    .irp at, 0, 16, 32
    ldp x9, x10, [x17, 224 + \at]
    stp x9, x10, [sp, \at]
    .endr
    transfer ldp, ldr, x17
    blr x16
    close_frame
    ret
END(arch_forward)

FUNCTION(arch_call_method)
    mov x8, x0
    mov x0, x1
    mov x1, x2
    mov x16, x3
    br x16
END(arch_call_method)

    .section .note.GNU-stack, "", %progbits

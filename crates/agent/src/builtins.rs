//! The agent's own `memcpy` and related functions, which the compiler calls at will.
//!
//! The process's definitions may be a sanitizer's. Those would report the agent's memory as races, and crash in a
//! thread that the sanitizer has not yet registered or has already released.

core::arch::global_asm!(
    r#"
.macro stridescope_hidden name
    .globl \name
    .hidden \name
    .type \name, @function
\name:
.endm

.text
.p2align 4
stridescope_hidden memcpy
stridescope_hidden memmove
    .cfi_startproc
    mov rax, rdi
    cmp rdx, 16
    jae 4f
    cmp edx, 8
    jae 3f
    cmp edx, 4
    jae 2f
    test edx, edx
    jz 9f
    // A short copy loads everything first, in pieces that may overlap.
    movzx ecx, byte ptr [rsi]
    movzx r8d, byte ptr [rsi + rdx - 1]
    mov r9d, edx
    shr r9d, 1
    movzx esi, byte ptr [rsi + r9]
    mov [rdi], cl
    mov [rdi + r9], sil
    mov [rdi + rdx - 1], r8b
    ret
2:  mov ecx, [rsi]
    mov esi, [rsi + rdx - 4]
    mov [rdi], ecx
    mov [rdi + rdx - 4], esi
    ret
3:  mov rcx, [rsi]
    mov rsi, [rsi + rdx - 8]
    mov [rdi], rcx
    mov [rdi + rdx - 8], rsi
    ret
4:  mov rcx, rdi
    sub rcx, rsi
    cmp rcx, rdx
    jb 6f
    // Forwards, with the last piece loaded before it can be overwritten.
    sub rdx, 16
    movups xmm1, [rsi + rdx]
    xor ecx, ecx
5:  movups xmm0, [rsi + rcx]
    movups [rdi + rcx], xmm0
    add rcx, 16
    cmp rcx, rdx
    jb 5b
    movups [rdi + rdx], xmm1
    ret
    // Backwards, as the destination starts inside the source.
6:  movups xmm1, [rsi]
7:  movups xmm0, [rsi + rdx - 16]
    movups [rdi + rdx - 16], xmm0
    sub rdx, 16
    cmp rdx, 16
    ja 7b
    movups [rdi], xmm1
9:  ret
    .cfi_endproc

stridescope_hidden memset
    .cfi_startproc
    mov r8, rdi
    mov eax, esi
    mov rcx, rdx
    rep stosb
    mov rax, r8
    ret
    .cfi_endproc

stridescope_hidden memcmp
stridescope_hidden bcmp
    .cfi_startproc
    xor ecx, ecx
    xor eax, eax
    // Whole words while they are equal, then bytes.
2:  lea r8, [rcx + 8]
    cmp r8, rdx
    ja 3f
    mov r9, [rdi + rcx]
    cmp r9, [rsi + rcx]
    jne 3f
    mov rcx, r8
    jmp 2b
3:  cmp rcx, rdx
    je 4f
    movzx eax, byte ptr [rdi + rcx]
    movzx r8d, byte ptr [rsi + rcx]
    inc rcx
    sub eax, r8d
    jz 3b
4:  ret
    .cfi_endproc

stridescope_hidden strlen
    .cfi_startproc
    // An aligned piece never crosses into a page that the string does not reach.
    mov rax, rdi
    and rax, -16
    mov ecx, edi
    and ecx, 15
    mov edx, -1
    shl edx, cl
    pxor xmm1, xmm1
2:  movdqa xmm0, [rax]
    pcmpeqb xmm0, xmm1
    pmovmskb ecx, xmm0
    and ecx, edx
    jnz 3f
    add rax, 16
    mov edx, -1
    jmp 2b
3:  bsf ecx, ecx
    add rax, rcx
    sub rax, rdi
    ret
    .cfi_endproc
"#
);

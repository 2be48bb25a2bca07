// Takes every kind of x86-64 branch that a user program can, through every kind of operand.
    .intel_syntax noprefix
    .globl _start
    .text
leaf:       ret
leaf_pop:   ret 16
leaf_rep:   rep ret
leaf_far:   retfq
handler:    call leaf
            ret
restorer:   mov eax, 15
            syscall

_start:
    mov ebp, 3
round:
    .irp value, 0, 1, 0x7fffffffffffffff, -1
    .irp cc, o, no, b, ae, e, ne, be, a, s, ns, p, np, l, ge, le, g
    movabs r11, \value
    cmp r11, -1
    j\cc 1f
    nop
1:  {disp32} j\cc 1f
    nop
1:
    .endr
    .endr

    mov ecx, 5
1:  loop 1b
    jrcxz 1f
    ud2
1:  mov ecx, 4
    jrcxz 2f
1:  cmp ecx, 2
    loopne 1b
2:  mov ecx, 4
1:  cmp ecx, ecx
    loope 1b
    movabs rcx, 1 << 32
    jecxz 1f
    ud2
1:  jmp 1f
1:  {disp32} jmp 1f
    ud2
1:  bnd jmp 1f
1:  call 1f
1:  pop rax

    .irp register, rax, rcx, rdx, rbx, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
    lea \register, [rip+leaf]
    call \register
    lea \register, [rip+1f]
    notrack jmp \register
    ud2
1:  lea \register, [rip+pointer]
    call [\register]
    .endr
    lea r11, [rip+pointer-16]
    mov ecx, 2
    mov r10d, 2
    call [r11+rcx*8]
    call [r11+r10*8]
    call [rip+pointer]
    push [rip+pointer]
    call [rsp]
    push rax
    call leaf_pop
    call leaf_rep

    .irp request, 0x1001, 0x1002
    mov eax, 158
    mov edi, \request
    lea rsi, [rip+pointer]
    syscall
    .endr
    call fs:[0]
    call gs:[0]

    lea rax, [rip+leaf_far]
    mov [rip+far_pointer], eax
    mov [rip+far_pointer+4], cs
    lea rax, [rip+1f]
    mov edx, cs
    push rdx
    push rax
    jmp fword ptr [rip+far_pointer]
1:  lea rax, [rip+leaf_near_far]
    mov [rip+far_pointer], eax
    call fword ptr [rip+far_pointer]
    mov rcx, rsp
    mov eax, ss
    push rax
    push rcx
    pushfq
    push rdx
    lea rax, [rip+1f]
    push rax
    iretq

1:  mov eax, 13                     // a handler for SIGUSR1, and the signal
    mov edi, 10
    lea rsi, [rip+action]
    xor edx, edx
    mov r10d, 8
    syscall
    mov eax, 39
    syscall
    mov edi, eax
    mov esi, 10
    mov eax, 62
    syscall

    mov eax, 9                      // code that is made, run, changed and run again
    xor edi, edi
    mov esi, 4096
    mov edx, 7
    mov r10d, 0x22
    mov r8, -1
    xor r9d, r9d
    syscall
    mov dword ptr [rax], 0xc39001eb
    call rax
    mov dword ptr [rax], 0xc39000eb
    call rax

    dec ebp
    jnz round
    mov eax, 231
    xor edi, edi
    syscall
leaf_near_far: retf

    .data
pointer:     .quad leaf
far_pointer: .quad 0
action:      .quad handler, 0x04000000, restorer, 0
    .section .note.GNU-stack, "", @progbits

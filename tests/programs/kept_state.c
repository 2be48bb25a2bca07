// Checks what a system call leaves in rcx and r11, what a return leaves below the stack, and ret imm16.
// flags: -static
#define _GNU_SOURCE
#include <stdio.h>
long after_syscall(void), below_stack(void), popped(void);
extern void absent(void) __attribute__((weak));
asm(".text\nafter_syscall: mov $110,%eax; stc; pushf; pop %rdx; syscall\n1: lea 1b(%rip),%rax\n"
    "xor %rcx,%rax; xor %r11,%rdx; or %rdx,%rax; ret\n"
    "below_stack: call 2f\n1: lea 1b(%rip),%rax; xor -8(%rsp),%rax\n2: ret\n"
    "popped: mov %rsp,%rax; push %rax; push %rax; call 1f; sub %rsp,%rax; ret\n1: ret $16");
int main(void) {
    long bad[3] = {0};
    for (int i = 0; i < 300000; i++) {
        bad[0] |= after_syscall();
        for (int k = 0; k < 30; k++) { bad[1] |= below_stack(); bad[2] |= popped(); }
        if (absent) absent();
    }
    printf("syscall %lx below the stack %lx popped %lx\n", bad[0], bad[1], bad[2]);
    return bad[0] || bad[1] || bad[2];
}

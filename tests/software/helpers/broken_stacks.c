// Spins where a stack cannot be unwound to its end, with SIGSEGV blocked and handled.
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

static volatile int sink;

__attribute__((noipa)) void too_deep(int depth) {
    if (depth) too_deep(depth - 1);
    else for (int turn = 0; turn < 100000; turn++) sink++;
    asm volatile("");
}

__attribute__((noipa)) void under_generated(void) { for (int turn = 0; turn < 100000; turn++) sink++; }

// Its unwind table trusts a frame pointer that it has replaced.
void wild_frame(void *pointer);
asm(".globl wild_frame; .type wild_frame, @function; wild_frame: .cfi_startproc\n"
    "push %rbp; .cfi_def_cfa %rbp, 16; mov %rdi, %rbp; mov $100000, %ecx\n"
    "1: dec %ecx; jnz 1b\n"
    "pop %rbp; .cfi_def_cfa %rsp, 8; ret; .cfi_endproc; .size wild_frame, . - wild_frame");

static void on_fault(int number) {}

int main(void) {
    sigset_t set;
    sigfillset(&set);
    signal(SIGSEGV, on_fault);
    sigprocmask(SIG_BLOCK, &set, 0);

    too_deep(2000);
    char *code = mmap(0, 8192, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, "\x50\xff\xd7\x58\xc3", 5);  // push rax; call rdi; pop rax; ret
    ((void (*)(void *))code)(under_generated);
    mprotect(code + 4096, 4096, PROT_NONE);
    void *pointers[] = {0, (void *)-8, (void *)(1ul << 63), code + 4096};
    for (int index = 0; index < 4; index++) wild_frame(pointers[index]);

    sigprocmask(SIG_BLOCK, 0, &set);
    printf("%p %d\n", code + 3, sigismember(&set, SIGSEGV) && signal(SIGSEGV, SIG_DFL) == on_fault);
}

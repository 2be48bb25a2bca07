// Each kind of fault reports the program's own addresses, and a handler can unwind through it.
#define _GNU_SOURCE
#include <execinfo.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <ucontext.h>
__attribute__((noipa)) static void burn(long n) { while (n--) if (n & 4) asm volatile(""); }
extern char divide_at[], illegal_at[], far_call_at[];
void divide(void), illegal(void), call_nothing(void), call_far_away(void);
asm(".text\ndivide: .cfi_startproc; xor %ecx,%ecx\ndivide_at: div %ecx; ret; .cfi_endproc\n"
    "illegal: .cfi_startproc; nop\nillegal_at: ud2; .cfi_endproc\n"
    "call_nothing: xor %eax,%eax; call *%rax\n"
    "call_far_away: movabs $0x4141414141414141,%rax\nfar_call_at: call *%rax");
static sigjmp_buf env;
static void *volatile pc, *volatile address;
static volatile int frames;
static void handler(int s, siginfo_t *si, void *v) {
    void *stack[32];
    pc = (void *)((ucontext_t *)v)->uc_mcontext.gregs[REG_RIP];
    address = si->si_addr;
    if (s != SIGSEGV) frames = backtrace(stack, 32);
    siglongjmp(env, 1);
}
static int wrong(void (*fault)(void), void *want_pc, void *want_address) {
    if (!sigsetjmp(env, 1)) { burn(100000); fault(); }
    return pc != want_pc || address != want_address;
}
int main(void) {
    struct sigaction sa = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO};
    int bad[5] = {0};
    sigaction(SIGFPE, &sa, 0); sigaction(SIGILL, &sa, 0); sigaction(SIGSEGV, &sa, 0);
    for (int i = 0; i < 300; i++) {
        bad[0] |= wrong(divide, divide_at, divide_at);
        bad[1] |= wrong(illegal, illegal_at, illegal_at);
        bad[2] |= frames < 6;
        bad[3] |= wrong(call_nothing, 0, 0);
        bad[4] |= wrong(call_far_away, far_call_at, 0);
    }
    printf("divide %d illegal %d unwind %d null %d non-canonical %d\n", bad[0], bad[1], bad[2], bad[3], bad[4]);
    return bad[0] || bad[1] || bad[2] || bad[3] || bad[4];
}

// SIGTRAP stays ignored, and then stays blocked with its handler, while new code and a far return run.
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
__attribute__((noipa)) static void burn(long n) { while (n--) if (n & 4) asm volatile(""); }
void far_return(void);
asm(".text\nfar_return: mov %cs,%eax; push %rax; lea 1f(%rip),%rax; push %rax; lretq\n1: ret");
static void handler(int s) {}
static void work(const char *number) { burn(40000000); far_return(); printf("%g\n", strtod(number, 0)); }
int main(void) {
    struct sigaction now; sigset_t set;
    signal(SIGTRAP, SIG_IGN);
    work("1.5");
    sigaction(SIGTRAP, 0, &now);
    int ignored = now.sa_handler == SIG_IGN;
    signal(SIGTRAP, handler);
    sigfillset(&set); sigprocmask(SIG_BLOCK, &set, 0);
    work("0x1p-1070");
    sigaction(SIGTRAP, 0, &now); sigprocmask(SIG_BLOCK, 0, &set);
    int kept = now.sa_handler == handler && sigismember(&set, SIGTRAP);
    printf("ignored %d blocked with its handler %d\n", ignored, kept);
    return !ignored || !kept;
}

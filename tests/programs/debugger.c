// Traces one child that asks for it and another that it attaches to, as debuggers do.
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>
__attribute__((noipa)) static void burn(long n) { while (n--) if (n & 4) asm volatile(""); }
int main(void) {
    int status;
    pid_t child = fork();
    if (!child) { if (ptrace(PTRACE_TRACEME, 0, 0, 0)) _exit(3); raise(SIGUSR1); _exit(0); }
    waitpid(child, &status, 0);
    printf("asked: %x\n", status);
    ptrace(PTRACE_CONT, child, 0, 0);
    waitpid(child, &status, 0);
    if (!(child = fork())) for (;;) burn(1000);
    burn(50000000);
    printf("attached: %ld\n", ptrace(PTRACE_SEIZE, child, 0, 0));
    kill(child, SIGKILL);
    return 0;
}

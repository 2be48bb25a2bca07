// The reference: single-steps a command. Writes each address and its code; a signal is address 0.
#define _GNU_SOURCE
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>
int main(int argc, char **argv) {
    int status, pass = 0;
    pid_t child = fork();
    if (!child) { ptrace(PTRACE_TRACEME, 0, 0, 0); execv(argv[2], argv + 2); _exit(127); }
    FILE *out = fopen(argv[1], "wb");
    while (waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
        struct user_regs_struct regs; long step[4] = {0};
        pass = WSTOPSIG(status) == SIGTRAP ? 0 : WSTOPSIG(status);
        if (!pass) {
            ptrace(PTRACE_GETREGS, child, 0, &regs);
            step[0] = regs.rip;
            step[1] = regs.rax;
            for (int i = 0; i < 2; i++) step[2 + i] = ptrace(PTRACE_PEEKTEXT, child, regs.rip + 8 * i, 0);
        }
        fwrite(step, sizeof step, 1, out);
        ptrace(PTRACE_SINGLESTEP, child, 0, pass);
    }
    return fclose(out) || status;
}

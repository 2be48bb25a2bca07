// Threads that block every signal take known numbers of branches, at different speeds.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>
void quick(long), slow(long);
asm(".text\n.type quick,@function\nquick: imul %rax,%rax; imul %rax,%rax; dec %rdi; jnz quick; ret; .size quick,.-quick\n"
    ".type slow,@function\nslow: .rept 8; imul %rax,%rax; .endr; dec %rdi; jnz slow; ret; .size slow,.-slow");
static void *run_slow(void *p) { prctl(PR_SET_NAME, "slow"); slow(100000000); return 0; }
__attribute__((noipa)) void calls_kernel(void) { for (int i = 0; i < 3000000; i++) getppid(); }
int main(int argc, char **argv) {
    sigset_t all; pthread_t t;
    sigfillset(&all); sigprocmask(SIG_BLOCK, &all, 0);
    if (argc > 1) { calls_kernel(); return 0; }
    pthread_create(&t, 0, run_slow, 0);
    quick(400000000);
    return pthread_join(t, 0);
}

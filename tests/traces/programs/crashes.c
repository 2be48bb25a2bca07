// Ends in the way that its argument names, three calls deep.
// flags: -g -fno-optimize-sibling-calls
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#define KEEP __attribute__((noipa))
#define IS(name) (!strcmp(how, name))

volatile int total, zero;
int *volatile nowhere = (int *)0x18;
void (*volatile nothing)(void);
void (*volatile wild)(void) = (void (*)(void))0xdeadbeefdeadbeef;

KEEP void step(int n) { total += n; }
KEEP void store(void) { total++; *nowhere = 1; total++; }
KEEP void bottomless(int n) { bottomless(n + 1); total++; }
KEEP void giving_up(int number) { abort(); }
KEEP void noting(int number) { total++; }

KEEP void inner(const char *how) {
    if (IS("handled")) signal(SIGSEGV, giving_up);
    if (IS("store") || IS("thread") || IS("child") || IS("handled")) store();
    if (IS("null")) nothing();
    if (IS("wild")) wild();
    if (IS("divide")) total /= zero;
    if (IS("trap")) __builtin_trap();
    if (IS("abort")) abort();
    if (IS("libc")) total = strlen((char *)nowhere);
    if (IS("overflow")) bottomless(0);
    if (IS("bus")) total = *(int *)mmap(0, 4096, PROT_READ, MAP_SHARED, fileno(tmpfile()), 0);
    if (IS("asleep")) puts(""), fflush(stdout), pause();
    if (IS("kill")) raise(SIGKILL);
    if (IS("survives")) signal(SIGUSR1, noting), raise(SIGUSR1), raise(SIGWINCH), exit(3);
    total++;
}

KEEP void *outer(void *how) { inner(how); total++; return 0; }

int main(int count, char **arguments) {
    char *how = arguments[1];
    for (long left = count > 2 ? atol(arguments[2]) : 100; left; left--) step(left);
    pthread_t thread;
    if (IS("thread")) pthread_create(&thread, 0, outer, how), pthread_join(thread, 0);
    else if (IS("child") && fork()) wait(0);
    else outer(how);
    return 0;
}

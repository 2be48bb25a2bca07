// Reaches one spinning function in many ways, and prints what backtrace() sees in each.
#include <alloca.h>
#include <execinfo.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#define FRAME extern "C" __attribute__((noipa))
#define NO_TAIL_CALL asm volatile("")

static long spins;
static volatile int sink;

FRAME void tick(void) { sink++; }

FRAME void spin(const char *name) {
    void *frames[400];
    char line[8192];
    int count = backtrace(frames, 400), size = sprintf(line, "%s %d", name, gettid());
    for (int level = 1; level < count; level++) size += sprintf(line + size, " %p", frames[level]);
    line[size++] = '\n';
    if (write(1, line, size) != size) abort();
    for (long turn = 0; turn < spins; turn++) tick();
}

FRAME void second_tail(void) { spin("tail"); }
FRAME void first_tail(void) { sink++; second_tail(); }

FRAME void recurse(int depth) {
    if (depth) recurse(depth - 1); else spin("recursion");
    NO_TAIL_CALL;
}

FRAME void large_frame(void) {
    volatile char buffer[1 << 20];
    buffer[0] = 0;
    spin("large");
    sink = buffer[0];
}

FRAME void moving_frame(int size) {
    volatile char *buffer = (char *)alloca(size);
    buffer[0] = 0;
    large_frame();
    sink = buffer[0];
}

// The compiler finds such a frame's caller through a saved pointer.
FRAME void realigned_frame(int size, int, int, int, int, int, int on_stack) {
    alignas(64) volatile char aligned[64], *buffer = (char *)alloca(size);
    aligned[0] = buffer[0] = on_stack;
    spin("realigned");
    sink = aligned[0] + buffer[0];
}

FRAME int compare(const void *, const void *) { spin("callback"); return 0; }

FRAME void handler(int number) {
    spin(number == SIGUSR1 ? "signal" : "alternate");
    if (number == SIGUSR1) raise(SIGUSR2);
    NO_TAIL_CALL;
}

struct Cleanup { ~Cleanup() { spin("cleanup"); NO_TAIL_CALL; } };
FRAME void thrower(int depth) { if (!depth) throw 1; thrower(depth - 1); NO_TAIL_CALL; }
FRAME void cleaner(void) { Cleanup cleanup; thrower(3); }
FRAME void catcher(void) {
    try { cleaner(); } catch (int) { spin("catch"); }
}

static jmp_buf place;
FRAME void jumper(int depth) { if (!depth) _longjmp(place, 1); jumper(depth - 1); NO_TAIL_CALL; }
FRAME void setter(void) {
    if (!_setjmp(place)) jumper(3);
    spin("longjmp");
    NO_TAIL_CALL;
}

FRAME void *thread(void *) { spin("thread"); return 0; }

FRAME void read_clock(void) {
    timespec now;
    for (long turn = 0; turn < spins / 8; turn++) clock_gettime(CLOCK_MONOTONIC, &now);
}

int main(int, char **arguments) {
    spins = atol(arguments[1]);
    first_tail();
    recurse(200);
    moving_frame(100);
    realigned_frame(100, 0, 0, 0, 0, 0, 1);
    int pair[2] = {};
    qsort(pair, 2, sizeof *pair, compare);

    stack_t alternate = {malloc(1 << 17), 0, 1 << 17};
    sigaltstack(&alternate, 0);
    struct sigaction action = {};
    action.sa_handler = handler;
    sigaction(SIGUSR1, &action, 0);
    action.sa_flags = SA_ONSTACK;
    sigaction(SIGUSR2, &action, 0);
    raise(SIGUSR1);

    catcher();
    setter();
    read_clock();
    pthread_t other;
    pthread_create(&other, 0, thread, 0);
    pthread_join(other, 0);
    if (fork() == 0) { spin("child"); _exit(0); }
    wait(0);
}

// Threads, forks, signals and generated code, each of which does the same work in every run.
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile long sink;
__attribute__((noipa)) static long even(long n) { return n / 2; }
__attribute__((noipa)) static long odd(long n) { return 3 * n + 1; }
static long (*volatile steps[])(long) = {even, odd};

static void *work(void *limit) {
    for (long start = 1; start < (long)limit; start++)
        for (long n = start; n != 1; n = steps[n & 1](n)) sink = n;
    return 0;
}

static void on_signal(int number) { work((void *)(long)number); }

// xor eax, eax; some nops; 1: inc eax; cmp eax, edi; jl 1b; ret
static void generate(void) {
    char *code = mmap((void *)0x10000000, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    for (int nops = 0; nops < 4; nops++) {
        memcpy(code, "\x31\xc0\x90\x90\x90\x90", 6);
        memcpy(code + 2 + nops, "\xff\xc0\x39\xf8\x7c\xfa\xc3", 7);
        for (int i = 1; i < 20; i++) sink = ((int (*)(int))code)(i);
    }
}

int main(void) {
    pthread_t threads[6];
    signal(SIGUSR1, on_signal);
    for (long i = 0; i < 6; i++) pthread_create(threads + i, 0, work, (void *)(300 + 50 * i));
    for (int i = 0; i < 20; i++) raise(SIGUSR1);
    generate();
    for (int i = 0; i < 6; i++) pthread_join(threads[i], 0);
    for (long i = 0; i < 20; i++)
        if (!fork()) {
            work((void *)(20 + i));
            generate();
            _exit(0);
        }
    for (int i = 0; i < 20; i++) wait(0);
}

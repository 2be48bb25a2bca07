// Loads, patches and replaces libraries whose one function returns a constant, and prints what ran.
// Built with -DVALUE=N -shared, it is such a library.
#define _GNU_SOURCE
#ifdef VALUE
static volatile int zero;
__attribute__((noipa)) static int constant(void) { return 0x5a5a0000 + VALUE; }
int value(void) { return constant() - 0x5a5a0000 + zero; }
#else
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

typedef int function(void);
static function *value;
static char *base;

static void load(const char *path) {
    Dl_info info;
    void *library = dlopen(path, RTLD_NOW);
    if (!library) exit(2);
    dladdr(value = (function *)dlsym(library, "value"), &info);
    base = info.dli_fbase;
}

// Often enough to be sampled. Gives -1 if the calls disagree.
static int run(void) {
    int first = value();
    for (int i = 0; i < 200000; i++) if (value() != first) return -1;
    return first;
}

static char *constant(void) { return (char *)memmem(base + 4096, 4096, "\0\x5a\x5a", 3) - 1; }

static volatile int stage, seen;
static void *keep_calling(void *unused) {
    while (stage == 0) value(), seen = -1;
    seen = value();
    return unused;
}

static void patch(const char *route, const char *path) {
    char *at = constant(), byte = 7;
    if (!strcmp(route, "mprotect")) {
        mprotect(base + 4096, 4096, PROT_READ | PROT_WRITE | PROT_EXEC);
        *at = byte;
        mprotect(base + 4096, 4096, PROT_READ | PROT_EXEC);
    } else if (!strcmp(route, "mem")) {
        if (pwrite(open("/proc/self/mem", O_RDWR), &byte, 1, (long)at) != 1) exit(3);
    } else if (!strcmp(route, "file")) {
        if (pwrite(open(path, O_WRONLY), &byte, 1, at - base) != 1) exit(3);
    } else {
        int file = open(path, O_RDWR);
        char *copy = mmap(0, 8192, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
        run();
        copy[at - base] = byte;
    }
}

int main(int count, char **arguments) {
    const char *what = arguments[1];
    setvbuf(stdout, 0, _IONBF, 0);
    if (!strcmp(what, "call")) {
        load(arguments[2]);
        printf("%d\n", run());
        if (count > 3) printf("%p\n", base);
    } else if (!strcmp(what, "fork")) {
        pid_t child = fork();
        if (child) wait(0);
        load(arguments[child ? 2 : 3]);
        printf("%d %p\n", run(), base);
    } else if (!strcmp(what, "early")) {
        int file = open(arguments[2], O_WRONLY);
        load(arguments[2]);
        printf("%d ", run());
        if (pwrite(file, "\7", 1, constant() - base) != 1) exit(3);
        printf("%d\n", run());
    } else {
        // A child patches while its other thread runs the code, and then the parent looks.
        pthread_t thread;
        load(arguments[2]);
        printf("%d ", run());
        if (!fork()) {
            pthread_create(&thread, 0, keep_calling, 0);
            while (!seen) {}
            patch(what, arguments[2]);
            stage = 1;
            pthread_join(thread, 0);
            printf("%d %d ", run(), seen);
            exit(0);
        }
        wait(0);
        printf("%d\n", run());
    }
    return 0;
}
#endif

// Cancelling a thread that sleeps in read unwinds its stack from inside a signal handler.
// flags: -fexceptions
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>
__attribute__((noipa)) static void burn(long n) { while (n--) if (n & 4) asm volatile(""); }
static int ends[2], cleaned;
static void clean(void *p) { cleaned++; }
static void *sleeper(void *p) {
    char byte;
    pthread_cleanup_push(clean, 0);
    burn(3000000);
    while (read(ends[0], &byte, 1) > 0) {}
    pthread_cleanup_pop(0);
    return 0;
}
int main(void) {
    if (pipe(ends)) return 2;
    for (int i = 0; i < 20; i++) {
        pthread_t t;
        pthread_create(&t, 0, sleeper, 0);
        usleep(5000);
        pthread_cancel(t);
        pthread_join(t, 0);
    }
    printf("cleaned %d\n", cleaned);
    return cleaned != 20;
}

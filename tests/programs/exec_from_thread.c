// The first thread exits; of the busy threads that are left, one runs exec.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
__attribute__((noipa)) static void burn(long n) { while (n--) if (n & 4) asm volatile(""); }
static char *self, next[16];
static void *spin(void *p) { for (;;) burn(1000); }
static void *again(void *p) { burn(20000000); execl(self, self, next, NULL); _exit(2); }
int main(int argc, char **argv) {
    int round = argc > 1 ? atoi(argv[1]) : 0; pthread_t t;
    printf("round %d leader %d\n", round, getpid() == gettid());
    fflush(stdout);
    if (round == 4) return 7;
    self = argv[0];
    snprintf(next, sizeof next, "%d", round + 1);
    pthread_create(&t, 0, spin, 0);
    pthread_create(&t, 0, again, 0);
    if (round & 1) pthread_exit(0);
    spin(0);
}

// Computes and checks its answers in two threads until its input ends; says when it has begun.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
static volatile int done, wrong;
static int compare(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }
static void *work(void *p) {
    for (unsigned round = 1; !done; round++) {
        int v[509];
        for (int i = 0; i < 509; i++) v[i] = i * (round % 508 + 1) % 509;
        qsort(v, 509, sizeof *v, compare);
        for (int i = 0; i < 509; i++) wrong |= v[i] != i;
        getppid();
    }
    unsigned long base;
    asm volatile("rdgsbase %0" : "=r"(base));
    wrong |= (base != 0) << 1;
    return 0;
}
int main(void) {
    pthread_t t[2]; char byte;
    for (int i = 0; i < 2; i++) pthread_create(&t[i], 0, work, 0);
    printf("%d\n", getpid());
    fflush(stdout);
    wrong |= (read(0, &byte, 1) != 0) << 2;
    done = 1;
    for (int i = 0; i < 2; i++) pthread_join(t[i], 0);
    printf("wrong %d\n", wrong);
    return wrong;
}

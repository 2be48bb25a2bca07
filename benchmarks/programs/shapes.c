/* shapes loop|threads|recursion BRANCHES: takes about that many branches, in one of three shapes. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define APART __attribute__((noinline))
enum { THREADS = 256, DEPTH = 20000 };

static __thread volatile unsigned sink;

APART static void odd(unsigned value) { sink += value; }
APART static void even(unsigned value) { sink ^= value; }

APART static void *loop(void *rounds) {
    unsigned state = 1;
    for (long round = 0; round < (long)rounds; round++) {
        state = state * 1103515245 + 12345;
        if (state >> 28 > 2)
            odd(state);
        else
            even(state);
    }
    return NULL;
}

APART static void descend(long depth);

APART static void turn(long depth) {
    descend(depth - 1);
    sink++;
}

APART static void descend(long depth) {
    if (depth > 0)
        (depth % 3 ? descend : turn)(depth - 1);
    odd(depth);
}

int main(int count, char **words) {
    long branches = atol(words[count - 1]);
    if (!strcmp(words[1], "loop")) {
        loop((void *)(branches / 4));
    } else if (!strcmp(words[1], "threads")) {
        pthread_t threads[THREADS];
        for (int at = 0; at < THREADS; at++)
            pthread_create(&threads[at], NULL, loop, (void *)(branches / 4 / THREADS));
        for (int at = 0; at < THREADS; at++)
            pthread_join(threads[at], NULL);
    } else {
        for (long left = branches / 4; left > 0; left -= DEPTH)
            descend(left < DEPTH ? left : DEPTH);
    }
}

/* Every count in this program can be worked out by hand. */
#include <stdlib.h>

volatile int sink;

__attribute__((noinline)) void third(int i) { sink += i; }
__attribute__((noinline)) void even(int i) { sink ^= i; }
__attribute__((noinline)) void odd(int i) { sink -= i; }
void (*volatile by_parity[])(int) = {even, odd};

static inline __attribute__((always_inline)) void bump(void) {
    sink++; /* inlined */
}

__attribute__((noinline)) void work(int turns) {
    sink = 1; /* entry */
    for (int i = 0; i < turns; i++) {
        bump();
        if (i % 3 == 0)
            third(i); /* third */
        if (i % 4 == 0)
            by_parity[i % 16 == 0](i); /* indirect */
        if (sink == 123456789)
            abort(); /* never */
    }
    sink = 2; /* exit */
}

#ifndef LIBRARY
int main(int count, char **words) {
    for (int round = 0; round < 5; round++)
        work(count > 1 ? atoi(words[1]) : 1200);
    return 0;
}
#endif

// Takes another way in the round that its argument names. The tests find lines by their comments.
// flags: -g -O0
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

volatile int total;
char way;
long odd_round;

void usual(void) { total++; }
void unusual(void) { total--; }

void check(long round) {
    void (*actions[])(void) = {usual, unusual};
    int is_odd = round == odd_round;
    if (is_odd & (way == 'c')) // conditional
        total += 2;
    actions[is_odd & (way == 'i')](); // indirect
    long is_fatal = is_odd & (way == 'x');
    *(int *)((long)&total & (is_fatal - 1)) += 1;
}

void *work(void *unused) {
    for (long round = 0; round < 50000; round++) check(round); // loop
    return 0;
}

int main(int count, char **arguments) {
    way = arguments[1][0];
    odd_round = atol(arguments[2]);
    total += strlen(arguments[3]);
    pthread_t thread;
    if (count > 4) return pthread_create(&thread, 0, work, 0) + pthread_join(thread, 0);
    work(0); // start
}

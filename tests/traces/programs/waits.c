// Waits in several ways, and prints how long each call took by its own clock.
// flags: -g -fno-optimize-sibling-calls -Wl,-z,now
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#define KEEP __attribute__((noipa))

volatile int total;
int ends[2];

KEEP long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

KEEP void tiny(void) { total++; }
KEEP void handler(int number) { total++; }
KEEP void alarm_soon(void) { setitimer(ITIMER_REAL, &(struct itimerval){{0}, {0, 10000}}, 0); }
KEEP void nap(void) { usleep(10000); }
KEEP void until_signal(void) { alarm_soon(); pause(); }
// The handler returns to a read that begins again.
KEEP void restarted(void) {
    char byte;
    if (!fork()) usleep(30000), _exit(write(ends[1], "", 1));
    alarm_soon();
    total += read(ends[0], &byte, 1);
    wait(0);
}

int main(void) {
    void (*ways[])(void) = {nap, until_signal, restarted};
    const char *names[] = {"nap", "until_signal", "restarted"};
    total = pipe(ends);
    signal(SIGALRM, handler);
    for (int turn = 0; turn < 15; turn++) {
        long began = now();
        ways[turn % 3]();
        long ended = now();
        for (int left = 200; left; left--) tiny();
        dprintf(1, "%s %ld %ld\n", names[turn % 3], began, ended);
    }
}

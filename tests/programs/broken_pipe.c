// A long write whose reader goes away returns a short count, once, and the next one fails.
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>
static char data[4 << 20];
int main(void) {
    int ends[2];
    signal(SIGPIPE, SIG_IGN);
    alarm(20);
    for (volatile long i = 0; i < 30000000; i++) {}
    if (pipe(ends)) return 2;
    if (!fork()) _exit(read(ends[0], data, 1) != 1);
    close(ends[0]);
    long first = write(ends[1], data, sizeof data), second = write(ends[1], data, sizeof data);
    printf("short %d then broken %d\n", first > 0 && first < sizeof data, second < 0 && errno == EPIPE);
    return 0;
}

// flags: -w
// workers COUNT ROUNDS [users|scribble]: forks workers that all live until the last has worked.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

__attribute__((noipa)) static long work(long rounds) {
    long sum = 0;
    char text[32];
    while (rounds--) sum += snprintf(text, sizeof text, "%ld", rounds);
    return sum;
}

// Fills with noise each of the recorder's segments that is writable, and counts the others.
static void scribble(void) {
    unsigned long starts[16], ends[16];
    int count = 0, refused = 0;
    char line[256];
    for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);)
        if (strstr(line, "SYSV")) sscanf(line, "%lx-%lx", starts + count, ends + count), count++;
    int is_writable[16];
    for (int i = 0; i < count; i++) {
        is_writable[i] = read(open("/dev/zero", O_RDONLY), (char *)ends[i] - 1, 1) == 1;
        refused += !is_writable[i];
    }
    printf("read-only %d of %d\n", refused, count);
    fflush(stdout);
    alarm(1);
    for (int i = 0; i < count; i++)
        if (is_writable[i]) read(open("/dev/urandom", 0), (char *)starts[i], ends[i] - starts[i]);
}

int main(int count, char **arguments) {
    int workers = atoi(arguments[1]), done[2], release[2], status, good = 0;
    const char *kind = count > 3 ? arguments[3] : "";
    char byte = 0;
    if (pipe(done) || pipe(release)) return 2;
    long wanted = work(atol(arguments[2]));
    for (int i = 0; i < workers; i++)
        if (!fork()) {
            close(release[1]);
            if (*kind && setuid(60000 + i % 3)) _exit(2);
            if (!strcmp(kind, "scribble") && i == 0) scribble(), _exit(1);
            int is_right = work(atol(arguments[2])) == wanted;
            close(done[1]);
            _exit(read(release[0], &byte, 1) || !is_right);
        }
    close(done[1]);
    if (read(done[0], &byte, 1)) return 2;
    close(release[1]);
    while (wait(&status) > 0) good += status == 0;
    printf("%d good\n", good);
    return 0;
}

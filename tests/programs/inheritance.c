// Prints what it inherited: signal dispositions and mask, personality, limits and environment.
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <sys/personality.h>
#include <sys/resource.h>
#include <unistd.h>
int main(void) {
    struct sigaction sa; sigset_t mask; struct rlimit files;
    sigprocmask(SIG_BLOCK, 0, &mask);
    for (int s = 1; s < 32; s++) { sigaction(s, 0, &sa); printf("%d%d ", sa.sa_handler == SIG_IGN, sigismember(&mask, s)); }
    getrlimit(RLIMIT_NOFILE, &files);
    printf("\npersonality %x files %ld\n", personality(0xffffffff), (long)files.rlim_cur);
    for (char **setting = environ; *setting; setting++) puts(*setting);
    return 0;
}

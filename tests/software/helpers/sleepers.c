// Threads that wait in epoll_wait, which fails with EINTR and forgets its timeout when woken.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/time.h>
#include <unistd.h>

static int interruptions;

static void *wait_briefly(void *unused) {
    struct epoll_event event;
    for (int i = 0, poller = epoll_create1(0); i < 100; i++)
        if (epoll_wait(poller, &event, 1, 5) < 0) __sync_fetch_and_add(&interruptions, 1);
    return unused;
}

int main(int count, char **arguments) {
    struct epoll_event event;
    pthread_t threads[4];
    setvbuf(stdout, 0, _IONBF, 0);
    if (count > 1) {
        puts("waiting");
        return epoll_wait(epoll_create1(0), &event, 1, atoi(arguments[1]));
    }
    signal(SIGALRM, SIG_IGN);
    for (int i = 0; i < 4; i++) pthread_create(threads + i, 0, wait_briefly, 0);
    // Only now: pthread_create blocks signals, and the kernel queues those even with no tracer.
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, 0);
    wait_briefly(0);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], 0);
    printf("%d EINTR\n", interruptions);
    return 0;
}

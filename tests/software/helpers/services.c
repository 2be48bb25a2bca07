// Services that a recorder could hold up. Each works until it reads a byte, and then does its part.
#define _GNU_SOURCE
#include <errno.h>
#include <linux/io_uring.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ptrace.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile int finished;
static void nothing(int number) { (void)number; }

__attribute__((noipa)) static void work_until_told(void) {
    char byte;
    do {
        for (volatile int i = 0; i < 100000; i++) {}
        raise(SIGUSR1);
    } while (!poll(&(struct pollfd){0, POLLIN}, 1, 0));
    if (read(0, &byte, 1) < 0) exit(2);
}

static void *start_children(void *unused) {
    for (int i = 0; i < 150; i++) {
        pid_t child = fork();
        if (!child) execl("/bin/true", "true", (char *)0), _exit(1);
        waitpid(child, 0, 0);
    }
    __sync_fetch_and_add(&finished, 1);
    return unused;
}

int main(int count, char **arguments) {
    const char *what = arguments[1];
    static char data[1 << 20];
    struct epoll_event event;
    struct io_uring_params ring = {.flags = IORING_SETUP_SQPOLL, .sq_thread_idle = 10};
    int ends[2], interrupted = 0;
    pthread_t thread;
    setvbuf(stdout, 0, _IONBF, 0);
    signal(SIGUSR1, nothing);
#ifdef TRACER
    return puts(ptrace(PTRACE_SEIZE, atoi(what), 0, 0) ? "refused" : "seized") < 0;
#endif
    if (!strcmp(what, "forks")) {
        for (int i = 0; i < 8; i++) pthread_create(&thread, 0, start_children, 0);
        for (int poller = epoll_create1(0); finished < 8;)
            interrupted += epoll_wait(poller, &event, 1, 50) < 0 && errno == EINTR;
        return printf("%d EINTR\n", interrupted) < 0;
    }
    if (!strcmp(what, "io_uring") && syscall(SYS_io_uring_setup, 8, &ring) < 0) return puts("none") < 0;
    if (!strcmp(what, "parent") && fork()) return wait(0) < 0;
    printf("%d\n", getpid());
    if (!strcmp(what, "read")) {
        while (!poll(&(struct pollfd){0, POLLIN}, 1, 0))
            interrupted += getrandom(data, sizeof data, 0) != sizeof data;
        return printf("%d cut short\n", interrupted) < 0;
    }
    work_until_told();
    puts("told");
    if (!strcmp(what, "write")) return pipe(ends) || write(ends[1], data, sizeof data);
    if (!strcmp(what, "wait")) return epoll_wait(epoll_create1(0), &event, 1, 600000);
    return 0;
}

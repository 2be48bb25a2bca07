// Answers each request on loopback with a hash of it. Prints its port; any failed call ends it.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>
static void check(int ok, const char *what) { if (!ok) { perror(what); exit(1); } }
static void *serve(void *p) {
    int fd = (long)p, poller = epoll_create1(0);
    struct epoll_event event = {EPOLLIN};
    static __thread unsigned long answer[1 << 15];
    check(!epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
    for (unsigned long x;;) {
        check(epoll_wait(poller, &event, 1, 60000) == 1, "epoll_wait");
        long got = read(fd, &x, 8);
        if (!got) return 0;
        check(got == 8, "read");
        for (int i = 0; i < 1 << 15; i++) answer[i] = x + i;
        check(write(fd, answer, sizeof answer) == sizeof answer, "write");
    }
}
int main(void) {
    struct sockaddr_in at = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}}; socklen_t size = sizeof at;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    check(!bind(listener, (void *)&at, size) && !listen(listener, 8) && !getsockname(listener, (void *)&at, &size), "listen");
    printf("%d\n", ntohs(at.sin_port));
    fflush(stdout);
    for (pthread_t t;;) {
        long fd = accept(listener, 0, 0);
        check(fd >= 0 && !pthread_create(&t, 0, serve, (void *)fd), "accept");
    }
}

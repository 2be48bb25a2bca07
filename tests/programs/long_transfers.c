// While an ignored signal keeps coming, big writes and reads are whole, and timeouts end on time.
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
enum { SIZE = 8 << 20, ROUNDS = 6 };
static char sent[SIZE], got[SIZE];
static int ends[2];
static void pester(void) {
    signal(SIGALRM, SIG_IGN);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, 0);
}
static int receive(void) {
    int wrong = 0;
    pester();
    close(ends[0]);
    for (int i = 0; i < 4 * ROUNDS; i++)
        wrong |= recv(ends[1], got, SIZE, MSG_WAITALL) != SIZE || memcmp(sent, got, SIZE);
    return wrong;
}
static long now_ms(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec * 1000 + t.tv_nsec / 1000000; }
int main(void) {
    struct iovec parts[3] = {{sent, 5}, {sent + 5, SIZE / 2 - 5}, {sent + SIZE / 2, SIZE / 2}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 3};
    struct epoll_event event; int cut = 0, wrong_data;
    pester();
    cut |= getrandom(sent, SIZE, 0) != SIZE;
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) return 2;
    if (!fork()) return receive();
    close(ends[1]);
    for (int i = 0; i < ROUNDS && !cut; i++) {
        cut |= (write(ends[0], sent, SIZE) != SIZE) << 1;
        cut |= (send(ends[0], sent, SIZE, 0) != SIZE) << 2;
        cut |= (writev(ends[0], parts, 3) != SIZE) << 3;
        cut |= (sendmsg(ends[0], &message, 0) != SIZE) << 4;
    }
    close(ends[0]);
    wait(&wrong_data);
    long start = now_ms();
    int result = epoll_wait(epoll_create1(0), &event, 1, 100), early = now_ms() - start < 100;
    printf("cut short %x wrong data %d wait gave %d early %d\n", cut, wrong_data, result, early);
    return cut || wrong_data || result || early;
}

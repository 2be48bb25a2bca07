// With no signal anywhere, calls that fill a large buffer fill all of it, in the right order.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>
enum { SIZE = 1 << 20, ROUNDS = 400 };
static char in[SIZE], out[SIZE];
static int ends[2];
static void *feed(void *unused) {
    struct iovec all = {out, SIZE};
    for (int i = 0; i < ROUNDS; i++) if (pwritev2(ends[1], &all, 1, -1, 0) != SIZE) _exit(3);
    return unused;
}
int main(void) {
    struct iovec parts[2] = {{in, 7}, {in + 7, SIZE - 7}};
    int zero = open("/dev/zero", O_RDONLY), cut[4] = {0};
    pthread_t feeder;
    for (int i = 0; i < SIZE; i++) out[i] = i % 251;
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) || pthread_create(&feeder, 0, feed, 0)) return 2;
    for (int i = 0; i < ROUNDS; i++) {
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
        cut[0] += recvmsg(ends[0], &message, MSG_WAITALL) != SIZE || memcmp(in, out, SIZE);
    }
    for (int i = 0; i < 4 * ROUNDS; i++) {
        cut[1] += pread(zero, in, SIZE, 0) != SIZE;
        cut[2] += readv(zero, parts, 2) != SIZE;
        cut[3] += preadv(zero, parts, 2, 0) != SIZE;
    }
    printf("cut short: recvmsg %d pread %d readv %d preadv %d\n", cut[0], cut[1], cut[2], cut[3]);
    return 0;
}

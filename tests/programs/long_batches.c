// While an ignored signal keeps coming, calls that wait for many messages, events or bytes get all.
// flags: -w
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>
enum { PARTS = 8, SIZE = 1 << 20, ROUNDS = 4 };
static char data[SIZE], text[PARTS];
static struct iovec pieces[PARTS], whole = {text, PARTS};
static struct mmsghdr messages[PARTS];
static int ends[2];

// A child writes "01234567" a byte at a time, to one descriptor or to each of several.
static void drip(const int *to, int step) {
    memset(text, 0, PARTS);
    if (fork()) return;
    for (int i = 0; i < PARTS; i++) usleep(1500), write(to[i * step], &"01234567"[i], 1);
    _exit(0);
}
static void swallow(int from, int pieces, int size) {
    if (fork()) return;
    while (pieces--) usleep(1000), recv(from, data, size, MSG_WAITALL);
    _exit(0);
}
static int got_text(long count) { return count == PARTS && !memcmp(text, "01234567", PARTS); }

static int receive_messages(void) {
    socketpair(AF_UNIX, SOCK_DGRAM, 0, ends);
    for (int i = 0; i < PARTS; i++) pieces[i] = (struct iovec){text + i, 1};
    drip(ends + 1, 0);
    int count = recvmmsg(ends[0], messages, PARTS, 0, 0), error = -1;
    getsockopt(ends[0], SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    return got_text(count) && !error;
}
static int send_messages(void) {
    socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends);
    setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &(int){1 << 14}, sizeof(int));
    for (int i = 0; i < PARTS; i++) pieces[i] = (struct iovec){data, 30000};
    swallow(ends[1], PARTS, 30000);
    int count = sendmmsg(ends[0], messages, PARTS, 0);
    if (count > 0 && count < PARTS) shutdown(ends[0], SHUT_WR);
    return count == PARTS;
}
static int low_water_mark(void) {
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    setsockopt(ends[0], SOL_SOCKET, SO_RCVLOWAT, &(int){PARTS}, sizeof(int));
    drip(ends + 1, 0);
    return got_text(readv(ends[0], (struct iovec[]){whole, {data, 100}}, 2));
}
static int room_for_control_data(void) {
    struct sockaddr_in at = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    bind(listener, &at, sizeof at), listen(listener, 1);
    getsockname(listener, &at, &(socklen_t){sizeof at}), connect(client, &at, sizeof at);
    struct msghdr message = {0, 0, &whole, 1, data, 64};
    drip(&client, 0);
    return got_text(recvmsg(accept(listener, 0, 0), &message, MSG_WAITALL));
}
static int terminal_minimum(void) {
    struct termios settings;
    int master = posix_openpt(O_RDWR | O_NOCTTY);
    if (master < 0 || unlockpt(master)) return 1;
    int terminal = open(ptsname(master), O_RDWR | O_NOCTTY);
    tcgetattr(terminal, &settings), cfmakeraw(&settings);
    settings.c_cc[VMIN] = PARTS;
    tcsetattr(terminal, TCSANOW, &settings);
    drip(&master, 0);
    long count = read(terminal, data, 100);
    return memcpy(text, data, PARTS), got_text(count);
}
static int splice_to_socket(void) {
    int tube[2];
    pipe(tube), socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    int size = fcntl(tube[1], F_SETPIPE_SZ, SIZE);
    if (size < 0) size = fcntl(tube[1], F_GETPIPE_SZ);
    write(tube[1], data, size);
    swallow(ends[1], PARTS, size / PARTS);
    long count = splice(tube[0], 0, ends[0], 0, 2 * size, 0);
    return shutdown(ends[0], SHUT_WR), count == size;
}
static int copy_file(void) {
    int from = fileno(tmpfile()), to = fileno(tmpfile());
    for (int i = 0; i < 16; i++) write(from, data, SIZE);
    long count = copy_file_range(from, &(off64_t){0}, to, 0, 32 * SIZE, 0);
    return close(from), close(to), count == 16 * SIZE;
}
static int asynchronous_events(void) {
    static aio_context_t context;
    struct io_event events[PARTS];
    struct iocb polls[PARTS];
    int writers[PARTS], seen = 0;
    if (!context && syscall(SYS_io_setup, 64, &context)) return 1;
    for (int i = 0; i < PARTS; i++) {
        pipe(ends), writers[i] = ends[1];
        polls[i] = (struct iocb){i, .aio_lio_opcode = IOCB_CMD_POLL, .aio_fildes = ends[0], POLLIN};
        syscall(SYS_io_submit, context, 1, &(struct iocb *){polls + i});
    }
    drip(writers, 1);
    long count = syscall(SYS_io_getevents, context, PARTS, PARTS, events, 0);
    for (int i = 0; i < count; i++) seen |= 1 << events[i].data;
    return seen == 255;
}
static int directory(void) {
    int folder = open("/usr/bin", O_RDONLY), whole = 1;
    for (int i = 0; i < 10; i++) {
        lseek(folder, 0, SEEK_SET), syscall(SYS_getdents64, folder, data, SIZE);
        whole &= !syscall(SYS_getdents64, folder, data, SIZE);
    }
    return whole;
}

#define CHECK(name) \
    do { \
        int whole = 1; \
        for (int i = 0; i < ROUNDS; i++) whole &= name(), wait(0); \
        printf(#name " %s\n", whole ? "whole" : "CUT SHORT"); \
    } while (0)

int main(void) {
    for (int i = 0; i < PARTS; i++) messages[i].msg_hdr = (struct msghdr){0, 0, pieces + i, 1};
    signal(SIGALRM, SIG_IGN);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, 0);
    CHECK(receive_messages);
    CHECK(send_messages);
    CHECK(low_water_mark);
    CHECK(room_for_control_data);
    CHECK(terminal_minimum);
    CHECK(splice_to_socket);
    CHECK(copy_file);
    CHECK(asynchronous_events);
    CHECK(directory);
    return 0;
}

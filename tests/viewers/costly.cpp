// Calls of every shape. The functions that `pure` reaches call no library.
#include <csetjmp>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>
#define KEEP extern "C" __attribute__((noipa))

volatile int total;
jmp_buf landing;

KEEP void leaf(int n) { while (n--) total++; }
KEEP void tail(int n) { total++; leaf(n); }
KEEP int fib(int n) { total++; return n < 2 ? n : fib(n - 1) * 3 ^ fib(n - 2); }
KEEP void pong(int n);
KEEP void ping(int n) { if (n) pong(n - 1); total++; }
KEEP void pong(int n) { ping(n); leaf(2); total++; }
KEEP void cheap() { leaf(1); total++; }
KEEP void dear() { leaf(500); total++; }
void (*volatile chosen[])(int) = {leaf, tail, ping};

KEEP void choose(int n) {
    switch (n % 7) {
    case 0: cheap(); break;
    case 1: total += 3; break;
    case 2: chosen[n % 3](n % 5); break;
    case 3: tail(4); break;
    case 4: total ^= n; break;
    case 5: fib(5); break;
    }
    total++;
}

KEEP void pure(int rounds) {
    for (int n = 0; n < rounds; n++) choose(n * n / 3 + n / 5);
    dear();
    fib(12);
    ping(300);
    total++;
}

KEEP void library(const char *text) { total += atoi(text); total += strlen(text); }
KEEP int library_tail(const char *text) { return atoi(text); }
KEEP void dive(int n) { if (!n) longjmp(landing, 1); dive(n - 1); total++; }
KEEP void fall(int n) { if (!n) throw n; fall(n - 1); total++; }
KEEP void jumper() { if (!setjmp(landing)) dive(5); cheap(); total++; }
KEEP void catcher() { try { fall(5); } catch (int) {} cheap(); total++; }
KEEP void handler(int) { leaf(100000); total++; }
KEEP void signalled() { raise(SIGUSR1); total++; }
KEEP void *thread(void *) { dear(); return nullptr; }
KEEP void child() { leaf(200000); _exit(0); }
KEEP void forker() { if (!fork()) child(); wait(nullptr); total++; }

int main(int argc, char **argv) {
    signal(SIGUSR1, handler);
    for (int round = 0; round < 3; round++) {
        pure(2000);
        library("12");
        library_tail("345");
        jumper();
        catcher();
        signalled();
    }
    pthread_t other;
    pthread_create(&other, nullptr, thread, nullptr);
    pthread_join(other, nullptr);
    if (argc > 1) forker();
    return 0;
}

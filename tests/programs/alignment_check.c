// Runs generated code, and makes calls, with the alignment check on and SIGBUS blocked.
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
// pushf; xorl $AC,(%rsp); popf; 1: call 2f; dec %edi; jnz 1b; pushf; xorl $AC,(%rsp); popf; 2: ret
static const char code[] = "\x9c\x81\x34\x24\0\0\4\0\x9d\xe8\x0d\0\0\0\xff\xcf\x75\xf7\x9c\x81\x34\x24\0\0\4\0\x9d\xc3";
static void on_signal(int number) { (void)number; }
int main(void) {
    char *page = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    sigset_t set;
    struct sigaction action;
    signal(SIGBUS, on_signal);
    sigemptyset(&set); sigaddset(&set, SIGBUS); sigprocmask(SIG_BLOCK, &set, 0);
    memcpy(page + 3, code, sizeof code);
    ((void (*)(int))(page + 3))(3000000);
    sigaction(SIGBUS, 0, &action);
    printf("handler kept %d\n", action.sa_handler == on_signal);
    return 0;
}

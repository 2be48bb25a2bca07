// Changes code in each way that programs do: its own text, flipped pages, a second mapping, the next instruction.
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
enum { RW = PROT_READ | PROT_WRITE, RX = PROT_READ | PROT_EXEC, CALLS = 400000 };
typedef int function(int);
function constant;
asm(".text\n.balign 16\nconstant: mov $0,%eax; ret");
static const char returns_constant[] = "\xb8\0\0\0\0\xc3";
static int is_stale(function *f, int want) {
    int stale = 0;
    for (int i = 0; i < CALLS; i++) stale |= f(want) != want;
    return stale;
}
int main(void) {
    int bad[4] = {0}, fd = memfd_create("code", 0);
    char *text = (char *)((uintptr_t)constant & -4096);
    char *flipped = mmap(0, 4096, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (ftruncate(fd, 4096)) return 2;
    char *writable = mmap(0, 4096, RW, MAP_SHARED, fd, 0), *runnable = mmap(0, 4096, RX, MAP_SHARED, fd, 0);
    char *both = mmap(0, 4096, RW | RX, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(flipped, returns_constant, 6);
    memcpy(writable, returns_constant, 6);
    memcpy(both, "\x89\x3d\x01\0\0\0\xb8\0\0\0\0\xc3", 12); /* mov %edi,1f+1(%rip); 1: mov $0,%eax; ret */
    for (int i = 0; i < 100; i++) bad[0] |= is_stale(constant, 0);
    for (int round = 1; round <= 25; round++) {
        mprotect(text, 4096, RW | RX); memcpy((char *)constant + 1, &round, 4); mprotect(text, 4096, RX);
        bad[0] |= is_stale(constant, round);
        mprotect(flipped, 4096, RW); memcpy(flipped + 1, &round, 4); mprotect(flipped, 4096, RX);
        bad[1] |= is_stale((function *)flipped, round);
        memcpy(writable + 1, &round, 4);
        bad[2] |= is_stale((function *)runnable, round);
        for (int i = 0; i < 40; i++) bad[3] |= ((function *)both)(round + i) != round + i;
    }
    printf("text %d flipped %d shared %d next instruction %d\n", bad[0], bad[1], bad[2], bad[3]);
    return bad[0] || bad[1] || bad[2] || bad[3];
}

// Maps over, and unmaps, all the free addresses in the 8 GiB below itself.
// flags: -fPIE -pie
#define _GNU_SOURCE
#include <stdio.h>
#include <sys/mman.h>
__attribute__((noipa)) static void burn(long n) { while (n--) if (n & 4) asm volatile(""); }
extern char __executable_start[];
int main(void) {
    long size = 8L << 30; char *start = __executable_start - size;
    burn(100000000);
    char *got = mmap(start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    burn(100000000);
    printf("mapped %d unmapped %d\n", got == start, munmap(start, size));
    burn(50000000);
    return 0;
}

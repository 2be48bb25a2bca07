// Runs under AddressSanitizer, whose leak check traces the program's own threads.
// flags: -fsanitize=address
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
__attribute__((noipa)) static void burn(long n) { while (n--) if (n & 4) asm volatile(""); }
int main(void) {
    for (int i = 0; i < 100; i++) { char *volatile p = malloc(1000 + i); burn(300000); free(p); }
    puts("no leaks");
    return 0;
}

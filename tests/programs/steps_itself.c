// Sets the trap flag, and counts its own single steps.
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
__attribute__((noipa)) static void burn(long n) { while (n--) if (n & 4) asm volatile(""); }
void stepped(void);
asm(".text\nstepped: pushf; orb $1,1(%rsp); popf; jmp 1f\n1: mov $5,%ecx\n2: dec %ecx; jnz 2b\n"
    "pushf; andb $0xfe,1(%rsp); popf; ret");
static volatile int steps;
static void count(int s) { steps++; }
int main(void) {
    signal(SIGTRAP, count);
    for (int i = 0; i < 50; i++) { burn(1000000); stepped(); }
    printf("steps %d\n", steps);
    return 0;
}

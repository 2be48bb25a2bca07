/* Takes every kind of branch, in two processes, a signal handler and generated code. It uses no
   C library, so that its recordings hold nobody else's code. */
#define FUNCTION __attribute__((noipa))

static FUNCTION long system_call(long number, long a, long b, long c, long d) {
    register long fourth __asm__("r10") = d, fifth __asm__("r8") = -1, sixth __asm__("r9") = 0;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(fourth), "r"(fifth), "r"(sixth)
                     : "rcx", "r11", "memory");
    return number;
}

enum { MMAP = 9, SIGACTION = 13, GETPID = 39, FORK = 57, EXIT = 60, WAIT = 61, KILL = 62 };

static FUNCTION long halve(long n) { return n / 2; }
static FUNCTION long triple(long n) { return 3 * n + 1; }
static long (*volatile rules[])(long) = {halve, triple};

FUNCTION long collatz(long n) {
    long steps = 0;
    for (; n != 1; steps++)
        n = rules[n & 1](n);
    return steps;
}

static FUNCTION long fibonacci(long n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
static FUNCTION void handle(int signal) { collatz(signal); }
static __attribute__((naked)) void restore(void) { __asm__("mov $15, %eax; syscall"); }

void _start(void) {
    long action[] = {(long)handle, 0x04000000, (long)restore, 0};
    system_call(SIGACTION, 10, (long)action, 0, 8);
    if (!system_call(FORK, 0, 0, 0, 0))
        system_call(EXIT, fibonacci(6), 0, 0, 0);
    system_call(WAIT, -1, 0, 0, 0);
    system_call(KILL, system_call(GETPID, 0, 0, 0, 0), 10, 0, 0);
    volatile int *generated = (int *)system_call(MMAP, 0x20000000, 4096, 7, 0x32);
    *generated = 0xc39001eb; /* jmp over a nop; ret */
    ((void (*)(void))generated)();
    system_call(EXIT, collatz(25) != 23, 0, 0, 0);
}

/* What the seeds record: direct and indirect calls, recursion, a stub, a signal and a fork.
   It also has an indirect function. */
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile int total;
static void handle(int number) { total += number; }
static int order(const void *a, const void *b) { return *(int *)a - *(int *)b; }
static int fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
int mangled(int n) __asm__("_ZN5space4workIiEET_S1_");
int mangled(int n) { return fib(n) + 1; }
static void *choose(void) { return total ? fib : mangled; }
int chosen(int n) __attribute__((ifunc("choose")));

__attribute__((noinline)) void work(void)
{
    int numbers[] = { 5, 3, 8, 1, 9, 2 };
    qsort(numbers, 6, sizeof(int), order);
    raise(SIGUSR1);
    total += mangled(7);
}

int main(void)
{
    signal(SIGUSR1, handle);
    int child = fork();
    work();
    return child && wait(0) < 0;
}

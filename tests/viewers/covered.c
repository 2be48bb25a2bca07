#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>

static jmp_buf landing;
static int total;

static int never(int n)
{
    if (n > 2)
        return 1;
    return 0;
}

static int classify(int n)
{
    switch (n % 7) {
    case 0: return 10;
    case 1: total++; break;
    case 2:
        total += 2;
    case 3:
        total += 3;
        break;
    case 4: total--; break;
    case 9:
        total = never(n);
        break;
    default:
        total ^= 1;
    }
    return n > 20 ? 1 : 2;
}

static void
count_down(int n)
{
    while (n--) {
        if (n % 3 == 0)
            continue;
        if (n == 4 && total > 0)
            break;
        total += n;
    }
    do total++; while (total % 5);
}

static int search(int n)
{
    total++;
    for (;;) {
        if (n > 9 && total)
            return n;
        else {
            int step = n % 2 + 1;
            if (step == 0)
                return 0;
            n += step;
        }
    }
}

static int fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }

static void flee(int n)
{
    if (n)
        longjmp(landing, 1);
    total = 0;
}

static void leave(void)
{
    printf("%d\n", total);
    exit(0);
}

int main(int argc, char **argv)
{
    for (int i = 0; i < 30; i++)
        total += classify(i);
    for (int i = 0; i < 4; i++) for (int j = 0; j < 3; j++) total++;
    for (int i = 0; i < 3; i++) {
        count_down(9 + i);
        search(i);
        if (i == 7) {
            puts("never");
        } else if (i == 1) {
            total += fib(8);
        }
    }
    if (argc > 5 || (argv[0] == 0 && total))
        total = never(total);
    if (!setjmp(landing)) {
        flee(1);
        puts("not reached");
    }
    leave();
    return never(3);
}

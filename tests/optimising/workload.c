/* Recursion, callbacks, a jump table, and return sites that are also jump targets. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define APART __attribute__((noinline)) static

static volatile unsigned sink;

APART void rare(unsigned x) { sink += x; }

APART unsigned descend(unsigned x) {
  if (x % 3) sink = descend(x / 3);
  if (x & 4) rare(x);
  return sink + x;
}

APART unsigned choose(unsigned x) {
  switch (x % 6) {
    case 0: rare(x); break;
    case 1: sink ^= x; break;
    case 2: sink = descend(x); break;
    case 3: sink -= 7; break;
    case 4: sink *= 3; break;
  }
  return sink;
}

static int compare(const void *a, const void *b) {
  unsigned x = *(const unsigned *)a, y = *(const unsigned *)b;
  if (x & 1) rare(y);
  return (x > y) - (x < y);
}

/* With a second argument, a forked child does the work. */
int main(int argc, char **argv) {
  unsigned state = 1, values[8];
  if (argc > 2 && fork()) return wait(NULL) < 0;
  for (int round = atoi(argv[1]); round; round--) {
    for (int i = 0; i < 8; i++) {
      state = state * 1103515245 + 12345;
      values[i] = choose(state >> 16) + state;
    }
    qsort(values, 8, sizeof *values, compare);
  }
  printf("%u %u\n", values[0], sink);
  return 0;
}

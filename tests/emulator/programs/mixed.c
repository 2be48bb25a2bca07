// Sorts, formats, switches and leaves by longjmp: every kind of branch, and the same on each run.
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static jmp_buf out;
static int compare(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }
__attribute__((noinline)) static void leave(int depth) { depth ? leave(depth - 1) : longjmp(out, 1); }

int main(void) {
  int numbers[60];
  static char text[8192];
  for (int i = 0; i < 60; i++) numbers[i] = i * 7919 % 61;
  qsort(numbers, 60, sizeof *numbers, compare);
  for (int i = 0; i < 12; i++) sprintf(text + strlen(text), "%d %x %.2f %s", i, i, i / 3.0, "and");
  memmove(text + 1, text, 5000);
  if (!setjmp(out)) leave(5);
  printf("%zu\n", strlen(text));
  return 3;
}

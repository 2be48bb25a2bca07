/* Its counts are known: `main` calls `classify` 3000 times, and the comments give the rest. */
static volatile unsigned sink;

__attribute__((noipa)) static void often(unsigned x) { sink += x; }
__attribute__((noipa)) static void seldom(unsigned x) { sink -= x; }
__attribute__((noipa)) static void never(unsigned x) { sink *= x; }
__attribute__((noipa)) static void inner(unsigned x) { sink ^= x; }
static void (*volatile chosen)(unsigned);

static inline __attribute__((always_inline)) void helper(unsigned x) {
  if (x % 10 == 1)
    inner(x); /* 300 */
  sink++;
}

__attribute__((noipa)) void classify(unsigned x) {
  if (x % 4)
    often(x); /* 2250 */
  else
    seldom(x); /* 750 */
  helper(x);
  if (x > 1000000)
    never(x); /* 0 */
  chosen(x);
  sink++;
}

__attribute__((noipa)) void first(unsigned x) { sink += 1; }
__attribute__((noipa)) void second(unsigned x) { sink += 2; }

int main(void) {
  for (unsigned x = 0; x < 3000; x++) {
    chosen = x % 30 ? first : second;
    classify(x);
  }
  return 0;
}

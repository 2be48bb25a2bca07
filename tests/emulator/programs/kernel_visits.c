// Enters the kernel in each way that a branch recorder tells apart.
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static volatile char *page;

__attribute__((noipa)) void trap_bench(void) {
#ifdef __aarch64__
  unsigned long value;
  asm volatile("mrs %0, ID_AA64ISAR0_EL1" : "=r"(value));
#endif
}

// The store is in the middle of its block.
__attribute__((noipa)) void touch(void) { asm volatile("nop"); *page = 1; asm volatile("nop"); }
__attribute__((noipa, aligned(65536), section(".text.far"))) void far(void) {}

int main(void) {
  page = mmap(0, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  for (int i = 0; i < 10; i++) {
    trap_bench();
    getppid();
    madvise((void *)page, 1, MADV_DONTNEED);
    touch();
    madvise(far, 1, MADV_DONTNEED);
    far();
  }
  return 7;
}

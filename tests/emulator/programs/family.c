// Calls `counted` a known number of times in threads, a child and signal handlers, amid signals.
#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile int ticks, *page;
__attribute__((noipa)) void counted(void) {}
__attribute__((noipa)) void handled(void) {}
static void (*volatile pointer)(void) = counted;
static void repeat(long times) { while (times--) pointer(); }
static void *in_thread(void *times) { prctl(PR_SET_NAME, "worker"); repeat((long)times); return 0; }
void on_tick(int number) { handled(); ticks++; }
void on_fault(int number) { handled(); mprotect((void *)page, 1, PROT_WRITE | PROT_READ); }
__attribute__((noipa)) void touch(void) { *page = 1; }

int main(int argc, char **argv) {
  pthread_t threads[3];
  for (long i = 0; i < 3; i++) pthread_create(&threads[i], 0, in_thread, (void *)(1000 * (i + 1)));
  for (long i = 0; i < 3; i++) pthread_join(threads[i], 0);
  if (!fork()) return repeat(500), 0;
  wait(0);
  signal(SIGALRM, on_tick);
  signal(SIGSEGV, on_fault);
  page = mmap(0, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  touch();
  long rounds = 0;
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, 0);
  for (; ticks < 12; rounds++) repeat(100);
  setitimer(ITIMER_REAL, &(struct itimerval){}, 0);
  printf("%ld %d %.0f\n", 100 * rounds, ticks + 1, cbrt(argc));
}

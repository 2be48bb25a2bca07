// Two threads in each of two processes spin for the given processor time, and report their ids.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
double seconds;
double used(void) {
  struct timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}
void *spin(void *unused) {
  dprintf(1, "%d\n", gettid());
  // Under emulation, starting up can take longer than that.
  for (double end = used() + seconds; used() < end;)
    for (volatile int i = 0; i < 300000; i++);
  return 0;
}
int main(int argc, char **argv) {
  pthread_t thread;
  seconds = atof(argv[1]);
  if (argc == 2) fork();
  pthread_create(&thread, 0, spin, 0);
  spin(0);
  pthread_join(thread, 0);
  wait(0);
  return 3;
}

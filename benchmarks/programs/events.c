// Repeats something that stops a traced program, and prints the microseconds that each took.
// Built with -DTRACER, it is a tracer that does nothing but follow a command.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static void on_signal(int number) { (void)number; }
static void *nothing(void *argument) { return argument; }

static void once(const char *what) {
    if (!strcmp(what, "signal")) {
        raise(SIGUSR1);
    } else if (!strcmp(what, "thread")) {
        pthread_t thread;
        pthread_create(&thread, 0, nothing, 0);
        pthread_join(thread, 0);
    } else {
        pid_t child = fork();
        if (!child && !strcmp(what, "exec")) execl("/bin/true", "true", (char *)0);
        if (!child) _exit(0);
        waitpid(child, 0, 0);
    }
}

#ifdef TRACER
static int trace(char **command) {
    pid_t first = fork(), pid;
    if (!first) { raise(SIGSTOP); execv(command[0], command); _exit(127); }
    waitpid(first, 0, WUNTRACED);
    long options = PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE | PTRACE_O_TRACEEXEC;
    if (ptrace(PTRACE_SEIZE, first, 0, options)) return 1;
    kill(first, SIGCONT);
    for (int status; (pid = waitpid(-1, &status, __WALL)) > 0;)
        if (WIFSTOPPED(status)) ptrace(PTRACE_CONT, pid, 0, status >> 16 ? 0L : (long)WSTOPSIG(status));
    return 0;
}
#endif

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

int main(int count, char **arguments) {
    if (count < 3) return 2;
#ifdef TRACER
    return trace(arguments + 1);
#endif
    signal(SIGUSR1, on_signal);
    int times = atoi(arguments[2]);
    for (int i = 0; i < 5; i++) once(arguments[1]);
    double start = now();
    for (int i = 0; i < times; i++) once(arguments[1]);
    printf("%.4f\n", (now() - start) / times);
    return 0;
}

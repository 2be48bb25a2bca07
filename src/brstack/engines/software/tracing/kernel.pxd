from libc.string cimport memset

cdef extern from *:
    void synchronize "__sync_synchronize" () nogil

cdef extern from "<time.h>" nogil:
    cdef struct timespec:
        long tv_sec
        long tv_nsec
    cdef struct itimerspec:
        timespec it_value
    int CLOCK_MONOTONIC
    int clock_gettime(int clock, timespec *time)

cdef extern from "<signal.h>":
    cdef struct signal_action "sigaction":
        void (*sa_handler)(int) noexcept nogil
        int sa_flags
    cdef struct sigevent:
        int sigev_signo
    int SA_RESTART
    int SIGCHLD
    int sigaction(int number, signal_action *action, signal_action *previous)

cdef extern from "<sys/syscall.h>" nogil:
    long SYS_futex
    long SYS_ptrace
    long SYS_timer_create
    long SYS_timer_settime

cdef extern from "<setjmp.h>" nogil:
    ctypedef struct sigjmp_buf:
        pass
    int sigsetjmp(sigjmp_buf place, int with_mask)
    void siglongjmp(sigjmp_buf place, int value)

cdef extern from "<errno.h>":
    int last_error "errno"

cdef extern from "<unistd.h>" nogil:
    long syscall(long number, ...)


cdef inline void handle(int number, void (*handler)(int) noexcept nogil) noexcept:
    cdef signal_action action
    memset(&action, 0, sizeof(action))
    action.sa_handler, action.sa_flags = handler, SA_RESTART
    sigaction(number, &action, NULL)


cdef inline long now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec * 1_000_000_000 + time.tv_nsec

cdef extern from *:
    unsigned int fetch_and_add "__sync_fetch_and_add" (unsigned int *word, unsigned int value) nogil
    void synchronize "__sync_synchronize" () nogil

cdef extern from "<time.h>":
    cdef struct timespec:
        long tv_sec
        long tv_nsec
    int CLOCK_MONOTONIC
    int clock_gettime(int clock, timespec *time)

cdef extern from "<signal.h>":
    cdef struct signal_action "sigaction":
        void (*sa_handler)(int) noexcept nogil
        int sa_flags
    int SA_RESTART
    int SIGCHLD
    int sigaction(int number, signal_action *action, signal_action *previous)

cdef extern from "<sys/syscall.h>":
    long SYS_futex

cdef extern from "<unistd.h>":
    long syscall(long number, ...)

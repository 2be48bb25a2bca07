cdef extern from *:
    void synchronize "__sync_synchronize" () nogil

cdef extern from "<time.h>" nogil:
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

cdef extern from "<sys/syscall.h>" nogil:
    long SYS_futex
    long SYS_ptrace

cdef extern from "<sys/wait.h>":
    ctypedef struct siginfo_t:
        int si_pid
        int si_code
        int si_status
    int P_PID
    int CLD_TRAPPED
    int waitid(int kind, int id, siginfo_t *info, int options)

cdef extern from "<unistd.h>" nogil:
    long syscall(long number, ...)
    long pread(int descriptor, void *buffer, size_t size, long offset)


cdef inline long now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec * 1_000_000_000 + time.tv_nsec

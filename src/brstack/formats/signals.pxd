# What a handler of memory faults needs of the C library.
cdef extern from "<signal.h>" nogil:
    ctypedef struct SignalInfo "siginfo_t":
        void *si_addr

    cdef struct Action "sigaction":
        void (*sa_sigaction)(int, SignalInfo *, void *) noexcept nogil
        int sa_flags

    int sigaction(int number, const Action *new, Action *old)
    int raise_signal "raise"(int number)
    const int SIGBUS, SA_SIGINFO

cdef extern from "<sys/mman.h>" nogil:
    void *map_memory "mmap"(void *start, size_t size, int access, int flags, int file, long offset)
    const int PROT_READ, MAP_PRIVATE, MAP_ANONYMOUS, MAP_FIXED

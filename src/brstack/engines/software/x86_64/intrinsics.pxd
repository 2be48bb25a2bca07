from libc.stdint cimport uint64_t

cdef extern from *:
    uint64_t read_tsc "__builtin_ia32_rdtsc"() nogil

cimport cython

@cython.final
cdef class Memory:
    cdef object view
    cdef char *start

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from brstack.outputs.script.address_range cimport AddressRange
from brstack.outputs.script.memory cimport Memory
from brstack.util.memo cimport Memo

@cython.final
cdef class Ranges:
    cdef char *store
    cdef uint32_t *hints
    cdef list retired
    cdef int64_t used
    cdef object spaces
    cdef object space
    cdef uint64_t space_key
    cdef bint is_bare
    cdef bint has_symbol
    cdef bint has_dso
    cdef Memory storage
    cdef Memory hint_storage
    cdef Memo pages

    cdef AddressRange *search(self, uint64_t pid, uint64_t key, uint64_t address) except NULL
    cdef AddressRange *at(self, uint64_t place) noexcept
    cdef uint64_t *newest(self, uint64_t key, uint64_t address) except NULL
    cdef int forget(self, int64_t extra) except -1
    cdef int64_t add(self, uint64_t pid, uint64_t key, uint64_t address) except -1

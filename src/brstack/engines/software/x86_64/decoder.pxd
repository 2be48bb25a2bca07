from libc.stdint cimport uint8_t

from brstack.engines.software.x86_64.steps cimport Step

cdef int decode(Step *step, const uint8_t *code) except -1

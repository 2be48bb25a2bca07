from libc.stdint cimport uint8_t

from brstack.engines.software.x86_64.steps cimport FlowStep

cdef int decode(FlowStep *step, const uint8_t *code) except -1

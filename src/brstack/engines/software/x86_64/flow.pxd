cimport cython
from libc.stdint cimport int16_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from brstack.engines.software.x86_64.blocks cimport BlockTable
from brstack.engines.software.x86_64.steps cimport FlowStep

@cython.final
cdef class FlowGraph:
    cdef FlowStep *steps
    cdef int count
    cdef uint8_t *code
    cdef uint64_t start
    cdef uint32_t size
    cdef bint checks_early

    cdef list storage
    cdef BlockTable blocks
    cdef uint64_t first_place
    cdef bint keeps_ranges
    cdef bint is_private
    cdef bint volatile
    cdef int16_t *step_at
    cdef uint16_t *pending
    cdef int pending_count
    cdef uint32_t root

    cdef int find(self, object program, object source, uint64_t first_place, uint64_t address) except -1
    cdef int index_at(self, int64_t offset) noexcept
    cdef void follow(self, object program, uint32_t offset)
    cdef bint is_usable(self, object program, FlowStep *step, uint32_t offset)
    cdef bint leads_on(self, FlowStep *step, int setter) noexcept
    cdef bint reach(self, int64_t offset) noexcept
    cdef bint is_translated(self, uint32_t offset) noexcept
    cdef bint may_start_function(self, uint32_t offset) noexcept
    cdef uint32_t take_pending(self) noexcept

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from brstack.engines.software.cache.counter_table cimport CounterTable, Range
from brstack.engines.software.x86_64.blocks cimport BlockTable, TranslatedBlock
from brstack.engines.software.x86_64.flow cimport FlowGraph
from brstack.engines.software.x86_64.steps cimport FlowStep
from brstack.engines.software.x86_64.writer cimport CodeWriter

@cython.final
cdef class Counters:
    cdef CounterTable table
    cdef CodeWriter writer
    cdef BlockTable blocks
    cdef FlowGraph flow
    cdef uint32_t row

    cdef void describe(self, TranslatedBlock *block, int index) noexcept
    cdef void write_entry(self, TranslatedBlock *block, int index, bint falls_in)
    cdef void open_row(self, int index)
    cdef void write_untaken(self, int index)
    cdef void write_arrival(self, uint64_t place, bint ignores_flags)
    cdef bint range_goes_on(self, int index) noexcept
    cdef bint ignores_flags_at(self, int64_t offset) noexcept
    cdef uint32_t add_row(self, int index)
    cdef void add_counter(self, FlowStep *last, Range counted, uint8_t ending)

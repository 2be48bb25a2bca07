cimport cython
from libc.stdint cimport uint64_t

from brstack.engines.software.x86_64.addresses cimport AddressWriter
from brstack.engines.software.x86_64.flow cimport FlowGraph
from brstack.engines.software.x86_64.steps cimport FlowStep
from brstack.engines.software.x86_64.writer cimport CodeWriter

@cython.final
cdef class Copier:
    cdef CodeWriter writer
    cdef AddressWriter addresses
    cdef FlowGraph flow
    cdef bint swapped
    cdef bint has_r10

    cdef void copy(self, FlowStep *step, uint64_t address)
    cdef void load_r10(self, uint64_t place)
    cdef void swap(self, bint swapped, uint64_t address)
    cdef void write_comparison(self, int index, uint64_t address)

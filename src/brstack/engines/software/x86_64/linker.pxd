cimport cython
from libc.stdint cimport uint32_t, uint64_t

from brstack.engines.software.x86_64.addresses cimport AddressWriter
from brstack.engines.software.x86_64.blocks cimport TranslatedBlock, BlockTable
from brstack.engines.software.x86_64.counters cimport Counters
from brstack.engines.software.x86_64.flow cimport FlowGraph
from brstack.engines.software.x86_64.writer cimport CodeWriter, Stamp

# Beyond the ways into a block: a call that needs a trampoline, a pad, and a jump that the translator
# aims at its own note. For that one, the address is the number of its step.
cdef enum:
    INDIRECT_CALL = 3
    PAD
    DEFERRED

cdef struct Link:
    uint64_t address
    # The end of the branch to aim. For a pad, its header, or 0 if it is yet to be written.
    uint32_t end
    uint32_t way

@cython.final
cdef class Linker:
    cdef CodeWriter writer
    cdef BlockTable blocks
    cdef AddressWriter addresses
    cdef Counters counters
    cdef Stamp lookup
    cdef bytearray storage
    cdef Link *links
    cdef int count
    cdef uint64_t lowest
    cdef uint64_t highest
    cdef object witness

    cdef void begin(self, object source)
    cdef void add(self, uint32_t end, uint64_t address, uint32_t way) noexcept
    cdef void jump(self, uint64_t target, uint32_t way)
    cdef void write_pad(self, TranslatedBlock *block)
    cdef void arrive(self, uint64_t place, bint ignores_flags)
    cdef void link(self)
    cdef void publish(self, FlowGraph flow, int count)

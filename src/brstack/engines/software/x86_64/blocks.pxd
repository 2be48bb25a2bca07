cimport cython
from libc.stdint cimport uint8_t, uint32_t, uint64_t

from brstack.engines.software.x86_64.writer cimport CodeWriter, Stamp

# The ways into a block: for a jump that has just checked for a full log, for any other, for a call.
cdef enum:
    CHECKED
    UNCHECKED
    CALLED

# What the cache holds for one place in a module. An offset of 0 means nothing yet.
cdef struct TranslatedBlock:
    uint64_t place
    TranslatedBlock *next_in_bucket
    uint32_t[3] ways_in
    uint32_t stub
    uint32_t call_stub
    # The jumps and calls that go to the stubs meanwhile: a list threaded through `waiting`.
    uint32_t waiting
    # The entry of its first version, which leads to the newest once that is stale.
    uint32_t forwarder
    # Whether it checks for a full log before it can branch on.
    uint8_t checks_early
    uint8_t has_pad
    # For `count`: whether it sets all the flags before anything can see them.
    uint8_t ignores_flags

cdef struct Waiting:
    uint32_t end
    uint32_t way
    uint32_t next

@cython.final
cdef class BlockTable:
    cdef CodeWriter writer
    cdef object storage
    cdef TranslatedBlock **buckets
    cdef list slabs
    cdef TranslatedBlock *unused
    cdef uint32_t unused_count
    cdef bytearray waiting

    cdef TranslatedBlock *find(self, uint64_t place) noexcept
    cdef TranslatedBlock *get(self, uint64_t place) except NULL
    cdef uint32_t stub_of(self, TranslatedBlock *block) noexcept
    cdef void link(self, uint32_t end, TranslatedBlock *block, uint32_t way)
    cdef void link_waiting(self, TranslatedBlock *block)
    cdef bint forget_block(self, TranslatedBlock *block)
    cdef void wait(self, uint32_t end, TranslatedBlock *block, uint32_t way)
    cdef uint32_t way_in(self, TranslatedBlock *block, uint32_t way)
    cdef uint32_t write_way_in(self, TranslatedBlock *block, uint32_t way)

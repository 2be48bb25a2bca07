cimport cython
from libc.stdint cimport uint32_t, uint64_t

from brstack.engines.software.cache.writer cimport CodeWriter, Stamp

# What the cache holds for one address of the program. An offset of 0 means nothing yet.
cdef struct Block:
    uint64_t address
    Block *next_in_bucket
    uint32_t entry
    # Whether it checks for a full log before it can branch on; if not, a way in that does.
    bint checks_early
    uint32_t checking_entry
    # The end of the jump that its landing pad takes when a lookup was for another address.
    uint32_t pad
    uint32_t stub
    # The jumps that go to the stub meanwhile: a list threaded through `waiting`.
    uint32_t waiting
    # The entry of its first version, which leads to the newest once that is stale.
    uint32_t forwarder

@cython.final
cdef class BlockTable:
    cdef CodeWriter writer
    cdef object storage
    cdef Block **buckets
    cdef list slabs
    cdef Block *unused
    cdef uint32_t unused_count
    cdef object waiting

    cdef Block *find(self, uint64_t address) noexcept
    cdef Block *get(self, uint64_t address) except NULL
    cdef void link(self, uint32_t end, Block *block, bint checked)
    cdef void link_waiting(self, Block *block)
    cdef bint forget_block(self, Block *block)
    cdef void wait(self, uint32_t end, Block *block, bint checked)
    cdef uint32_t way_in(self, Block *block, bint checked)

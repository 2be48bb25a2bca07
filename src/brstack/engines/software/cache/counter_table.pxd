cimport cython
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

from brstack.stream.log_cursor cimport Site

# How a range ends. With the last two, the thread goes on at the next instruction.
cdef enum:
    BRANCH
    NO_BRANCH
    SYSTEM_CALL

cdef struct Range:
    # From its first instruction to its last.
    uint16_t length
    uint16_t instructions
    uint16_t branches
    uint8_t last_size
    uint8_t ending

# Somewhere that indirect branches arrive.
cdef struct Target:
    uint64_t place
    uint32_t key

@cython.final
cdef class CounterTable:
    cdef readonly bytearray sites
    cdef readonly uint32_t count
    cdef readonly uint32_t most
    cdef readonly uint32_t to_pairs
    cdef bytearray ranges
    cdef bytearray targets

    cdef void add(self, Site last, Range counted)
    cdef void add_target(self, uint64_t place, uint32_t key)
    cdef Site site(self, uint32_t number) noexcept
    cdef Range range(self, uint32_t number) noexcept
    cdef uint64_t target(self, uint32_t key) noexcept
    cdef uint32_t pair_distance(self, uint32_t key) noexcept

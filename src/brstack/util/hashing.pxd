# Fibonacci hashing, for compiled loops' own tables.
from libc.stdint cimport uint64_t


cdef inline uint64_t scrambled(uint64_t word) noexcept nogil:
    """Its top bits depend on all of the word's. The factor is 2^64 over the golden ratio."""
    return word * <uint64_t>0x9E3779B97F4A7C15

# What the encoder and the decoder of a chunk must agree on, and the size of the encoder's tables.
from libc.stdint cimport uint32_t, uint64_t

cdef enum:
    NUMBERS = 65536
    CONTEXTS = 65536
    LONGEST_RUN = 4096
    SLOT_BITS = 18
    SLOTS = 262144
    # The bits of a run's first byte.
    RUN_STARTS = 1
    RUN_STOPS = 2
    RUN_HAS_THREAD = 4
    RUN_IS_32_BIT = 64


cdef inline uint64_t scrambled(uint64_t word) noexcept nogil:
    """Part of the format, so it must not change with the hash of other tables."""
    return word * <uint64_t>0x9E3779B97F4A7C15


cdef inline uint64_t context_of(uint64_t history) noexcept nogil:
    return scrambled(history) >> 48


cdef inline uint64_t history_after(uint64_t history, uint64_t tag) noexcept nogil:
    return history << 8 ^ tag


cdef inline uint64_t odd_sites(const uint32_t *site, uint64_t count) noexcept nogil:
    """Eight at a time, which the compiler turns into vector instructions."""
    cdef uint32_t[8] sums = [0, 0, 0, 0, 0, 0, 0, 0]
    cdef uint64_t index, lane
    for index in range(count // 8):
        for lane in range(8):
            sums[lane] += site[8 * index + lane] & 1
    for index in range(count // 8 * 8, count):
        sums[0] += site[index] & 1
    return sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7]

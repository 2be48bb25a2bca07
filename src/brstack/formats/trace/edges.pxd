# What the encoder and the decoder of a chunk must agree on.
from libc.stdint cimport uint16_t, uint32_t, uint64_t

cdef struct Slot:
    uint64_t source
    uint64_t target
    uint64_t flags
    uint64_t number

# The number of the edge that a log entry stood for, in one table of sites.
cdef struct Recent:
    uint64_t target
    uint32_t site
    uint16_t table
    uint16_t number

cdef enum:
    EDGE_NUMBERS = 65536
    CONTEXTS = 65536
    LONGEST_RUN = 4096
    RECENTS = 32768
    # The bits of a run's first byte.
    RUN_STARTS = 1
    RUN_STOPS = 2
    RUN_HAS_THREAD = 4
    RUN_IS_32_BIT = 64


cdef inline uint64_t context_of(uint64_t history) noexcept nogil:
    return history * <uint64_t>0x9E3779B97F4A7C15 >> 48


cdef inline uint64_t history_after(uint64_t history, uint64_t number) noexcept nogil:
    return history << 8 ^ number

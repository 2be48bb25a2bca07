# One step of a transducer. `symbol` is the symbol plus one, and its output is `size` bytes.
from libc.stdint cimport uint32_t, uint64_t

cdef struct Transition:
    uint64_t state
    uint64_t following
    uint64_t start
    uint32_t size
    uint32_t symbol

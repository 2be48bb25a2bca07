# A translated block in the plug-in's heap: its four words, and then the four that blocks.py adds.
from libc.stdint cimport uint16_t, uint64_t

cdef struct Block:
    uint64_t start
    uint64_t last
    uint64_t size
    uint64_t area
    uint64_t fall_through
    uint64_t target
    uint64_t flags
    uint16_t level
    uint16_t is_indirect
    uint16_t is_counted
    uint16_t enters_kernel

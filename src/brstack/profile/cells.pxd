# The records of counting.py's tables.
from libc.stdint cimport uint64_t

cdef enum:
    # Where the upper parts of a slot's `tag` and `tally` begin.
    LENGTH_SHIFT = 34
    COUNT_SHIFT = 24
    REGION_PAIRS = 1024

# A branch as it was recorded, in the hash table.
cdef struct EdgeSlot:
    uint64_t source
    uint64_t target
    # The flag word's wanted bits. Above them, the length of the range that followed plus one, or 0.
    uint64_t tag
    # The thread's number, which is never 0. Above it, the count.
    uint64_t tally

# A row of a profile's edges: COLUMNS in counts.py.
cdef struct EdgeRow:
    uint64_t source_binary
    uint64_t source
    uint64_t target_binary
    uint64_t target
    uint64_t end
    uint64_t detail
    uint64_t count
    uint64_t mispredicts
    uint64_t cycles

# Addresses that lie in one mapping, for the address spaces that have one key.
cdef struct KnownRegion:
    uint64_t space_key
    uint64_t first
    # The last address minus the first.
    uint64_t extent
    uint64_t base
    uint64_t binary

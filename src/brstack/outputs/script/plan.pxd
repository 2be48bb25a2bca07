# Where printer.py wants stacks.py to set one branch stack into the text of a sample.
from libc.stdint cimport int64_t, uint64_t

cdef struct PlannedStack:
    int64_t text_at
    # The stack's entries in the batch.
    int64_t first
    int64_t count
    uint64_t pid
    # The key of the process's mappings.
    uint64_t key

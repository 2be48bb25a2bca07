# One frame of call_tree.py's tree. Its `weight` and `samples` leave out those of its children.
from libc.stdint cimport uint32_t, uint64_t

cdef struct TreeNode:
    uint64_t weight
    uint64_t samples
    uint32_t parent
    uint32_t label
    uint32_t depth
    # The next node in its bucket of the hash table, or 0.
    uint32_t next

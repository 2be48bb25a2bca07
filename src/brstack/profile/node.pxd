# One frame of call_tree.py's tree. Its `weight` leaves out that of its children.
from libc.stdint cimport uint64_t

cdef struct TreeNode:
    uint64_t parent
    uint64_t label
    uint64_t weight
    uint64_t depth

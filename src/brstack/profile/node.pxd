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

# One label's sums in frame_totals.py, and how many frames of the current stack have it.
cdef struct FrameTotal:
    uint64_t own
    uint64_t samples
    uint64_t inclusive
    uint64_t open

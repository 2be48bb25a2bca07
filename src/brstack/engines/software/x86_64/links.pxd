# Work that the translator puts off until it has written its blocks.
from libc.stdint cimport uint32_t, uint64_t

# Beyond the ways into a block: a call that needs a trampoline, a pad, and a jump that is aimed at its
# own note. For that one, the address is the number of its step.
cdef enum:
    INDIRECT_CALL = 3
    PAD
    DEFERRED

cdef struct Link:
    uint64_t address
    # The end of the branch to aim. For a pad, its header, or 0 if it is yet to be written.
    uint32_t end
    uint32_t way

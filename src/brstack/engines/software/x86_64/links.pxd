# Work that the translator puts off until it has written its blocks.
from libc.stdint cimport uint32_t, uint64_t

# Beyond the ways into a block: a call that needs a trampoline, and a pad.
cdef enum:
    INDIRECT_CALL = 3
    PAD

cdef struct Link:
    uint64_t address
    # The end of the branch to aim. For a pad, its header, or 0 if it is yet to be written.
    uint32_t end
    uint32_t way

# A step is what follows from an address and a few taken/not-taken bits: see walker.py.
from libc.stdint cimport uint8_t, uint32_t, uint64_t

cdef enum:
    # The bits are used up, or the step is long enough.
    PAUSED
    # It ends with a return to a call from before the step.
    COMPRESSED_RETURN
    # It ends with a branch whose target is in a TIP.
    INDIRECT
    INDIRECT_RETURN
    # It can go no further.
    NO_CODE
    NEEDS_BIT
    BAD_RETURN

# How a block ends.
cdef enum:
    MISSING
    RUNS_ON
    CONDITIONAL
    DIRECT
    RETURN
    OTHER_INDIRECT

# What steps need of a block.
cdef struct Leg:
    uint64_t end
    uint64_t source
    uint64_t target
    uint32_t flags
    uint8_t instructions
    uint8_t exit
    uint8_t is_call

cdef struct Step:
    uint64_t following
    uint64_t source
    uint32_t instructions
    uint8_t bits
    uint8_t ending
    uint8_t entries
    uint8_t calls
    # Where its entries, and then its calls' return addresses, are in the pool.
    uint32_t pooled
    uint32_t flags

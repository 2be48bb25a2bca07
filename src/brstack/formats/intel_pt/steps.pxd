cimport cython
from libc.stdint cimport uint8_t, uint32_t, uint64_t

from brstack.util.memo cimport Memo

# A step's goal. Any number below these is some taken/not-taken bits, oldest highest, below a
# leading 1. With no bits, the goal is the next indirect branch.
cdef enum:
    TO_INDIRECT_BRANCH = 1
    TO_ADDRESS = 1 << 9
    # Through the instruction that turned tracing off, whose target is or is not known.
    TO_EXIT_AT_ADDRESS
    TO_EXIT
    # Through a move to CR3, if one comes before the next packet is needed.
    TO_PAGING_CHANGE

# How a step ends.
cdef enum:
    # The bits are used up, or the step is long enough.
    PAUSED
    # With a return to a call from before the step.
    COMPRESSED_RETURN
    # With a branch whose target is in a TIP.
    INDIRECT
    INDIRECT_RETURN
    # At a goal other than those.
    ARRIVED
    ARRIVED_BY_RETURN
    # The code and the packets disagree.
    NO_CODE
    NEEDS_BIT
    BAD_RETURN
    MISSED

# How a block ends. Those from CONDITIONAL on need a packet.
cdef enum:
    MISSING
    RUNS_ON
    DIRECT
    CONDITIONAL
    RETURN
    NEAR_INDIRECT
    FAR

cdef enum:
    BLOCKS_A_STEP = 32
    # So many words can be read from any step's place in the pool.
    POOL_SLACK = 16

# What steps need of a basic block. `source` is its last instruction.
cdef struct BlockSummary:
    uint64_t end
    uint64_t source
    uint64_t target
    uint32_t flags
    uint8_t instructions
    uint8_t exit
    uint8_t is_call

cdef struct Step:
    uint64_t next_ip
    # The last instruction, and its flags if it is a branch.
    uint64_t source
    uint32_t flags
    uint32_t instructions
    uint8_t bits
    uint8_t ending
    uint8_t entries
    uint8_t calls
    # Where its calls' return addresses, and then its entries, are in the pool.
    uint32_t pooled

@cython.final
cdef class StepCache:
    cdef Memo memo
    cdef uint64_t *pool
    cdef bytearray storage
    cdef object settings
    # The step that is being worked out, and its code.
    cdef Step step
    cdef uint64_t[BLOCKS_A_STEP] calls
    cdef uint64_t[3 * BLOCKS_A_STEP] entries
    cdef object code
    cdef uint64_t version

    cdef void forget(self)
    cdef Step *learn(self, code, uint64_t version, uint64_t ip, uint64_t goal, uint64_t address) except NULL
    cdef void take_bits(self, uint64_t marked)
    cdef void go_to(self, uint64_t address)
    cdef void go_to_exit(self, bint has_target, uint64_t target)
    cdef void go_to_paging_change(self)
    cdef BlockSummary *summary(self, uint64_t ip) except NULL
    cdef void run_block(self, BlockSummary *block) noexcept
    cdef void jump(self, BlockSummary *block, uint64_t target) noexcept
    cdef bint run_part(self, BlockSummary *block, uint64_t end) except -1
    cdef bint is_untraced(self, uint64_t address) except -1
    cdef bint hides_exit(self, uint64_t ip) except -1

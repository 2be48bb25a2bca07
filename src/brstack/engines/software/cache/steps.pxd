# One decoded instruction, as the decoder hands it to the translator.
from libc.stdint cimport uint8_t, uint64_t

cdef enum:
    MOST_STEPS = 48

cdef enum:
    PLAIN
    RELATIVE      # has a RIP-relative operand
    USES_GS
    JCC
    # From here on, a kind ends its block.
    LOOP
    JUMP
    CALL
    INDIRECT_JUMP
    INDIRECT_CALL
    RETURN
    RETURN_AND_POP
    SYSCALL
    UNTRANSLATABLE

cdef struct Step:
    uint64_t address
    # A direct target, a RIP-relative operand's address, or the bytes that a return pops.
    uint64_t operand
    # perf's flag word for a branch.
    uint64_t flags
    uint8_t size
    uint8_t kind
    # Where a RIP-relative displacement lies, or a jump's condition.
    uint8_t detail
    uint8_t uses_r11
    uint8_t sets_flags

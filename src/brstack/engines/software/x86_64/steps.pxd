# One decoded instruction, on its way to the translator.
from libc.stdint cimport int16_t, int32_t, uint8_t, uint16_t, uint32_t

cdef enum:
    MOST_STEPS = 512
    # Stands for a step that is not in this translation.
    OUTSIDE = -1

cdef enum:
    PLAIN
    RELATIVE      # has a RIP-relative operand
    USES_GS
    JCC
    # From here on, no code falls through to the next instruction without a branch or a stub.
    LOOP
    JUMP
    CALL
    INDIRECT_JUMP
    INDIRECT_CALL
    RETURN
    RETURN_AND_POP
    SYSCALL
    UNTRANSLATABLE

cdef struct FlowStep:
    # From the instruction's end to its direct target or its RIP-relative operand; or what it pops.
    int32_t distance
    # perf's flag word for a branch.
    uint32_t flags
    uint8_t size
    uint8_t kind
    # A conditional jump's condition; or else where the ModRM byte lies, or 0.
    uint8_t detail
    # Where the byte with the extension bits X and B lies, and whether those are a VEX's or a REX's.
    uint8_t extension_at
    uint8_t has_rex
    uint8_t has_vex
    uint8_t has_fs
    uint8_t is_relative
    uint8_t is_lea
    # One bit for each of the first eight registers that it may name, but for its memory operand.
    uint8_t names
    uint8_t uses_r11
    uint8_t reads_r10
    uint8_t writes_r10
    uint8_t sets_flags
    uint8_t reads_flags
    uint8_t may_store
    # The rest is the flow graph's. A label starts a block, which branches can lead to.
    uint8_t is_label
    uint8_t wants_check
    # A conditional jump whose note stands before its target, and so is written only if it is taken.
    uint8_t defers_note
    # The most branches that can have been logged since a check, by the jumps that lead here.
    uint8_t unchecked
    uint16_t offset
    # For that target, one more than the jump's number among the translator's links.
    int16_t deferred
    # The step that follows it in the program.
    int16_t next
    # For `count`: where the code of a label goes on after its counting.
    uint32_t body

# cython: boundscheck=False
"""Chooses what to translate: the code that jumps and returns lead to from one address.

That is about a function. Its blocks keep their order, so the copy falls through where the
original does, and the thread that waits for it need not ask again for each block.
"""

import cython
from cython.cimports.brstack.engines.software.x86_64 import steps
from cython.cimports.brstack.engines.software.x86_64.blocks import (
    CHECKED,
    BlockTable,
    TranslatedBlock,
)
from cython.cimports.brstack.engines.software.x86_64.decoder import decode
from cython.cimports.brstack.engines.software.x86_64.steps import FlowStep
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start
from cython.cimports.libc.stdint import int16_t, int64_t, uint16_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memset

from brstack.engines.software.cache.source import (
    BYTES_AFTER,
    BYTES_BEFORE,
    LONGEST_BLOCK,
    ProgramCode,
    Source,
)
from brstack.engines.software.x86_64.decoder import READS_AHEAD

_WINDOW = cython.declare(uint32_t, BYTES_BEFORE + BYTES_AFTER)
_PADDING = cython.declare(uint32_t, READS_AHEAD)
_LAST_START = cython.declare(uint32_t, LONGEST_BLOCK - 15)
_FUNCTION_ALIGNMENT = cython.declare(uint64_t, 16)
_DESCRIPTOR_ALIGNMENT = cython.declare(uint64_t, 32)
_FURTHEST = cython.declare(int64_t, 2**31 - 16)


class FlowGraph:
    """Finds the instructions that can be reached from an address, to translate them together.

    After `find`, `steps` holds `count` instructions in the order to write them.
    """

    def __init__(self, blocks: BlockTable, keeps_ranges: cython.bint) -> None:
        """With `keeps_ranges`, code that is fallen into is taken again, though it has a block."""
        self.blocks, self.keeps_ranges = blocks, keeps_ranges
        sizes = steps.MOST_STEPS * cython.sizeof(FlowStep), _WINDOW + _PADDING, 2 * _WINDOW + 2
        self.storage = [bytearray(size) for size in (*sizes, 4 * steps.MOST_STEPS + 2)]
        self.steps = cython.cast(cython.pointer[FlowStep], bytearray_start(self.storage[0]))
        self.code = cython.cast(cython.p_uchar, bytearray_start(self.storage[1]))
        # For each offset in the code, one more than the number of the step there.
        self.step_at = cython.cast(cython.pointer[int16_t], bytearray_start(self.storage[2]))
        self.pending = cython.cast(cython.pointer[uint16_t], bytearray_start(self.storage[3]))
        self.count = self.pending_count = 0

    def find(
        self, program: ProgramCode, source: Source, first_place: uint64_t, address: uint64_t
    ) -> cython.int:
        """Returns the count, which is 0 if the first instruction cannot be translated."""
        index: cython.int
        for index in range(self.count):
            self.step_at[self.steps[index].offset] = 0
        code: bytes = source.code
        self.first_place, self.start = first_place, source.start
        self.is_private, self.volatile = source.module.is_private, source.volatile
        self.size = min(len(code), _WINDOW)
        memcpy(self.code, bytes_start(code), self.size)
        memset(self.code + self.size, 0, _PADDING)
        self.count = self.pending_count = 0
        self.checks_early = False
        self.root = min(address - self.start, self.size)
        self.follow(program, self.root)
        # The last quarter is left for the range that is under way.
        most: cython.int = steps.MOST_STEPS - steps.MOST_STEPS // 4 * self.keeps_ranges
        while self.pending_count and self.count < most:
            self.follow(program, self.take_pending())
        for index in range(self.count):
            step: cython.pointer[FlowStep] = self.steps + index
            step[0].next = self.index_at(step[0].offset + step[0].size)
            if steps.JCC <= step[0].kind <= steps.JUMP:
                offset: int64_t = step[0].offset + step[0].size + step[0].distance
                target: cython.int = self.index_at(offset)
                if target != steps.OUTSIDE:
                    self.steps[target].is_label = True
        return self.count

    def index_at(self, offset: int64_t) -> cython.int:
        return self.step_at[offset] - 1 if 0 <= offset < self.size else steps.OUTSIDE

    def follow(self, program: ProgramCode, offset: uint32_t) -> None:
        """Decodes straight on, until the flow ends or joins code that is known."""
        label_offset: uint32_t = offset
        is_label: cython.bint = True
        has_branched: cython.bint = False
        # The last instruction that sets every flag, and so leaves room for a quick check.
        setter: cython.int = steps.OUTSIDE
        while self.count < steps.MOST_STEPS and not self.step_at[offset]:
            step: cython.pointer[FlowStep] = self.steps + self.count
            decode(step, self.code + offset)
            if not self.is_usable(program, step, offset):
                return
            if is_label or (self.is_private and offset - label_offset >= _LAST_START):
                step[0].is_label, label_offset, setter = True, offset, steps.OUTSIDE
            if step[0].sets_flags and step[0].kind != steps.USES_GS:
                setter = self.count
                if not (has_branched or self.checks_early) and label_offset == self.root:
                    step[0].wants_check = self.checks_early = True
            step[0].offset = offset
            self.count += 1
            self.step_at[offset] = self.count
            offset += step[0].size
            # A store may rewrite the very next instruction.
            is_label = step[0].kind > steps.JCC or (
                self.volatile and (step[0].may_store or step[0].kind == steps.JCC)
            )
            if step[0].kind in (steps.INDIRECT_JUMP, steps.RETURN) and label_offset == self.root:
                self.checks_early |= not has_branched
            has_branched |= step[0].kind >= steps.JCC
            if step[0].kind >= steps.JCC and not self.leads_on(step, setter):
                return
            may_join: cython.bint = is_label or (
                step[0].kind == steps.JCC and not self.keeps_ranges
            )
            if may_join and self.is_translated(offset):
                return
            if is_label and self.keeps_ranges and self.count >= steps.MOST_STEPS * 3 // 4:
                return
        if self.step_at[offset]:
            self.steps[self.step_at[offset] - 1].is_label = True

    def is_usable(
        self, program: ProgramCode, step: cython.pointer[FlowStep], offset: uint32_t
    ) -> cython.bint:
        end: uint64_t = self.start + offset + step[0].size
        if step[0].kind == steps.UNTRANSLATABLE or offset + step[0].size > self.size:
            return False
        if not -_FURTHEST < step[0].distance < _FURTHEST:
            return False
        if step[0].is_lea and step[0].is_relative:
            operand: uint64_t = end + step[0].distance
            if operand % _DESCRIPTOR_ALIGNMENT == 0:
                return not program.arms_critical_section(self.start + offset, operand)
        return True

    def leads_on(self, step: cython.pointer[FlowStep], setter: cython.int) -> cython.bint:
        """Notes where a branch leads. Returns whether the next instruction is worth having."""
        kind: cython.int = step[0].kind
        after: uint32_t = step[0].offset + step[0].size
        if kind <= steps.JUMP:
            target: int64_t = cython.cast(int64_t, after) + step[0].distance
            is_tail_call: cython.bint = (
                kind == steps.JUMP
                and (self.start + target) % _FUNCTION_ALIGNMENT == 0
                and not self.pending_count
            )
            is_ahead: cython.bint = not is_tail_call and self.reach(target)
            if not is_ahead and setter != steps.OUTSIDE:
                self.steps[setter].wants_check = True
            return kind != steps.JUMP
        if kind in (steps.CALL, steps.INDIRECT_CALL):
            return not self.may_start_function(after)
        return kind == steps.SYSCALL

    def reach(self, offset: int64_t) -> cython.bint:
        """Returns whether the code there is likely to come later in this translation."""
        if not 0 <= offset < self.size or self.step_at[offset] or self.is_translated(offset):
            return False
        self.pending[self.pending_count] = offset
        self.pending_count += 1
        return True

    def is_translated(self, offset: uint32_t) -> cython.bint:
        block: cython.pointer[TranslatedBlock] = self.blocks.find(self.first_place + offset)
        return block != cython.NULL and block[0].ways_in[CHECKED] != 0

    def may_start_function(self, offset: uint32_t) -> cython.bint:
        """After a call that never returns comes padding, which no jump so far leads beyond."""
        first: uint32_t = self.code[offset]
        if first not in (0x66, 0x90) and (first != 0x0F or self.code[offset + 1] != 0x1F):
            return False
        if first == 0x66 and self.code[offset + 1] not in (0x66, 0x2E, 0x90):
            return False
        index: cython.int
        for index in range(self.pending_count):  # noqa: SIM110
            if self.pending[index] >= offset:
                return False
        return True

    def take_pending(self) -> uint32_t:
        """The nearest after the root, and then those before it."""
        best: cython.int = 0
        index: cython.int
        for index in range(1, self.pending_count):
            if cython.cast(uint16_t, self.pending[index] - self.root) < cython.cast(
                uint16_t, self.pending[best] - self.root
            ):
                best = index
        offset: uint32_t = self.pending[best]
        self.pending_count -= 1
        self.pending[best] = self.pending[self.pending_count]
        return offset

# cython: boundscheck=False
"""Works out where the code leads from an address, given one packet, and remembers the answer.

That answer is a *step*: the instructions, taken branches and calls on the way to the packet's goal.
Programs repeat themselves, so a packet usually costs one look-up however many blocks it covers.
"""

from itertools import accumulate
from typing import TYPE_CHECKING

import cython
from cython.cimports.brstack.util.bits import bytearray_words, leading_zeros
from cython.cimports.brstack.util.memo import Memo, claim, clear, find, release
from cython.cimports.cpython.bytearray import PyByteArray_Resize
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memcpy, memset

from brstack.formats.intel_pt.settings import Settings
from brstack.model.branch import BranchType
from brstack.symbols.blocks import ProcessImage

if TYPE_CHECKING:  # the compiler has these from steps.pxd
    from cython.cimports.brstack.formats.intel_pt.steps import (
        ARRIVED,
        ARRIVED_BY_RETURN,
        BAD_RETURN,
        BLOCKS_A_STEP,
        COMPRESSED_RETURN,
        CONDITIONAL,
        DIRECT,
        FAR,
        INDIRECT,
        INDIRECT_RETURN,
        MISSED,
        MISSING,
        NEAR_INDIRECT,
        NEEDS_BIT,
        NO_CODE,
        POOL_SLACK,
        RETURN,
        RUNS_ON,
        TO_ADDRESS,
        TO_EXIT_AT_ADDRESS,
        TO_PAGING_CHANGE,
        BlockSummary,
        Step,
    )

_CALL, _IND_CALL = BranchType.CALL, BranchType.IND_CALL
_EXITS = {
    None: RUNS_ON,
    BranchType.COND: CONDITIONAL,
    BranchType.UNCOND: DIRECT,
    BranchType.CALL: DIRECT,
    BranchType.RET: RETURN,
}
_FLAGS = {kind: (kind or BranchType.UNKNOWN).flags for kind in (None, *BranchType)}
_MOST_STEPS = cython.declare(uint64_t, 1 << 19)
_MOST_BLOCKS = 1 << 16
_MOVE_TO_CR3 = tuple(bytes([0x0F, 0x22, 0xD8 + register]) for register in range(8))


class StepCache:
    """The steps found so far, by start, goal, goal's address and version of the code.

    The walkers of all processors share one.
    """

    if TYPE_CHECKING:
        memo: Memo
        step: Step
        calls: cython.pointer[int]
        entries: cython.pointer[int]

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.forget()

    def __dealloc__(self) -> None:
        release(cython.address(self.memo))

    def forget(self) -> None:
        clear(cython.address(self.memo))
        self.storage = bytearray(8 * POOL_SLACK)
        self.pool = bytearray_words(self.storage)

    def learn(
        self, code: ProcessImage, version: uint64_t, ip: uint64_t, goal: uint64_t, address: uint64_t
    ) -> cython.pointer[Step]:
        """Works out a step that the memo lacks, and keeps it there."""
        if self.memo.used >= _MOST_STEPS:
            self.forget()
        step = cython.address(self.step)
        memset(step, 0, cython.sizeof(Step))
        self.code, self.version, step[0].next_ip = code, version, ip
        if goal < TO_ADDRESS:
            self.take_bits(goal)
        elif goal == TO_ADDRESS:
            self.go_to(address)
        elif goal == TO_PAGING_CHANGE:
            self.go_to_paging_change()
        else:
            self.go_to_exit(goal == TO_EXIT_AT_ADDRESS, address)
        size: uint64_t = len(self.storage)
        PyByteArray_Resize(self.storage, size + 8 * step[0].calls + 24 * step[0].entries)
        self.pool, step[0].pooled = bytearray_words(self.storage), size // 8 - POOL_SLACK
        memcpy(self.pool + step[0].pooled, self.calls, 8 * step[0].calls)
        memcpy(self.pool + (step[0].pooled + step[0].calls), self.entries, 24 * step[0].entries)
        cell = claim(cython.address(self.memo), ip, goal, address, version)
        memcpy(cell[0].values, step, cython.sizeof(Step))
        return cython.cast(cython.pointer[Step], cell[0].values)

    def take_bits(self, marked: uint64_t) -> None:
        """Stops when the bits are used up, or at a branch whose target is elsewhere."""
        step = cython.address(self.step)
        count: uint64_t = 63 - leading_zeros(marked)
        for _ in range(BLOCKS_A_STEP):
            block = self.summary(step[0].next_ip)
            kind: cython.int = block[0].exit
            has_bit: cython.bint = step[0].bits < count
            is_taken: cython.bint = has_bit and marked >> (count - 1 - step[0].bits) & 1 != 0
            self.run_block(block)
            step[0].bits += has_bit and kind in (CONDITIONAL, RETURN)
            if kind == CONDITIONAL and not has_bit:
                step[0].ending = NEEDS_BIT
            elif kind == DIRECT or (kind == CONDITIONAL and is_taken):
                self.jump(block, block[0].target)
            elif kind == RETURN and not is_taken:
                step[0].ending = BAD_RETURN if has_bit else INDIRECT_RETURN
            elif kind == RETURN and step[0].calls:
                step[0].calls -= 1
                self.jump(block, self.calls[step[0].calls])
            elif kind >= RETURN:
                step[0].ending = COMPRESSED_RETURN if kind == RETURN else INDIRECT
            if step[0].ending or 0 < count == step[0].bits:
                return

    def go_to(self, address: uint64_t) -> None:
        """Stops before the instruction at the address, which no packet may lie before."""
        step = cython.address(self.step)
        for _ in range(BLOCKS_A_STEP):
            if step[0].next_ip == address:
                step[0].ending = ARRIVED
                return
            block = self.summary(step[0].next_ip)
            if address < block[0].end and self.run_part(block, address):
                return
            self.run_block(block)
            if block[0].exit == DIRECT:
                self.jump(block, block[0].target)
            elif block[0].exit >= CONDITIONAL:
                step[0].ending = MISSED
            if step[0].ending:
                return

    def go_to_exit(self, has_target: cython.bint, target: uint64_t) -> None:
        """Stops after the instruction that turned tracing off."""
        step = cython.address(self.step)
        at_first_branch: cython.bint = not has_target and self.hides_exit(step[0].next_ip)
        for _ in range(BLOCKS_A_STEP):
            block = self.summary(step[0].next_ip)
            last: uint64_t = target if has_target else _after_cr3(self.code, step[0].next_ip)
            if self.run_part(block, last):
                return
            self.run_block(block)
            leaves: cython.bint = block[0].exit >= CONDITIONAL
            if block[0].exit == DIRECT and has_target:
                leaves = block[0].target == target
            elif block[0].exit == DIRECT:
                leaves = at_first_branch or self.is_untraced(block[0].target)
            if leaves:
                # The return from an untraced callee is untraced too, so nothing would pop this.
                step[0].calls -= block[0].is_call
                step[0].ending = ARRIVED_BY_RETURN if block[0].exit == RETURN else ARRIVED
            elif block[0].exit == DIRECT:
                self.jump(block, block[0].target)
            if step[0].ending:
                return

    def go_to_paging_change(self) -> None:
        """Stays where it is if a packet is needed first: the change may be a far branch's."""
        step = cython.address(self.step)
        start: uint64_t = step[0].next_ip
        for _ in range(BLOCKS_A_STEP):
            block = self.summary(step[0].next_ip)
            if self.run_part(block, _after_cr3(self.code, step[0].next_ip)):
                return
            if block[0].exit >= CONDITIONAL:
                break
            self.run_block(block)
            if block[0].exit == DIRECT:
                self.jump(block, block[0].target)
            if step[0].ending:
                return
        memset(step, 0, cython.sizeof(Step))
        step[0].next_ip, step[0].ending = start, ARRIVED

    def summary(self, ip: uint64_t) -> cython.pointer[BlockSummary]:
        """A block is kept as a step is, under the goal 0. The next call may move it."""
        memo = cython.address(self.memo)
        kept = cython.cast(
            cython.pointer[BlockSummary], find(memo, ip, 0, 0, self.version)[0].values
        )
        if kept[0].exit != MISSING:
            return kept
        block = self.code.block(ip)
        kept = cython.cast(
            cython.pointer[BlockSummary], claim(memo, ip, 0, 0, self.version)[0].values
        )
        kept[0].end = kept[0].source = ip
        if block is not None:
            _, sizes, end, kind, target, is_far = block
            kept[0].end, kept[0].source = end % 2**64, (end - sizes[len(sizes) - 1]) % 2**64
            kept[0].target, kept[0].flags = target or 0, _FLAGS[kind]
            kept[0].instructions = len(sizes)
            kept[0].exit = FAR if is_far else _EXITS.get(kind, NEAR_INDIRECT)
            # A call of the next instruction only fetches an address, and hardware knows that.
            kept[0].is_call = not is_far and (
                kind is _IND_CALL or (kind is _CALL and target != end)
            )
        return kept

    def run_block(self, block: cython.pointer[BlockSummary]) -> None:
        """Adds a whole block to the step, as if its branch were not taken."""
        step = cython.address(self.step)
        step[0].instructions += block[0].instructions
        step[0].next_ip, step[0].source, step[0].flags = (
            block[0].end,
            block[0].source,
            block[0].flags,
        )
        self.calls[step[0].calls] = block[0].end
        step[0].calls += block[0].is_call
        if block[0].exit == MISSING:
            step[0].ending = NO_CODE

    def jump(self, block: cython.pointer[BlockSummary], target: uint64_t) -> None:
        entry: cython.pointer[uint64_t] = self.entries + 3 * self.step.entries
        entry[0], entry[1], entry[2] = block[0].source, target, block[0].flags
        self.step.entries += 1
        self.step.next_ip = target

    def run_part(self, block: cython.pointer[BlockSummary], end: uint64_t) -> cython.bint:
        """Ends the step at `end`, if one of the block's instructions ends there."""
        at: uint64_t = self.step.next_ip
        if not at < end <= block[0].end:
            return False
        sizes: bytes = self.code.block(at).sizes  # type: ignore[union-attr]
        count: uint64_t = 0
        while at < end:
            at += cython.cast(cython.uchar, sizes[count])
            count += 1
        if at == end:
            self.step.instructions += count
            self.step.next_ip, self.step.ending = end, ARRIVED
        return at == end

    def is_untraced(self, address: uint64_t) -> cython.bint:
        """Whether a direct branch to the address may have turned tracing off without saying so."""
        if not self.settings.hides_filter_exit:
            return False
        if self.settings.is_filtered_out:
            return self.settings.is_filtered_out(self.code.space, address)
        return self.code.block(address) is None

    def hides_exit(self, ip: uint64_t) -> cython.bint:
        """Whether a direct branch left an unknown filter. Only the first such branch surely ran.

        Any other near branch would have given its target, and a far one explains the packet.
        """
        if not self.settings.hides_filter_exit or self.settings.is_filtered_out:
            return False
        for _ in range(_MOST_BLOCKS):
            block = self.summary(ip)
            if block[0].exit == MISSING or _after_cr3(self.code, ip):
                return False
            if block[0].exit >= CONDITIONAL:
                return block[0].exit != FAR
            ip = block[0].target if block[0].exit == DIRECT else block[0].end
        return True


def _after_cr3(code: ProcessImage, ip: int) -> int:
    """Where the first move to CR3 in the block at `ip` ends, or 0."""
    block = code.block(ip)
    if block and b"\x0f\x22" in block.code:
        for size, end in zip(block.sizes, accumulate(block.sizes), strict=True):
            if size <= 4 and block.code.endswith(_MOVE_TO_CR3, end - size, end):
                return (ip + end) % 2**64
    return 0

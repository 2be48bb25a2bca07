"""A span: the instructions that a thread ran through from one taken branch to the next."""

from itertools import accumulate
from typing import NamedTuple

from brstack.model.branch import INTERRUPTIONS, NOT_ADDRESSES, Branch, BranchType
from brstack.symbols.blocks import DecodedBlock, ProcessImage
from brstack.symbols.space import Space

_T = BranchType
ALWAYS_TAKEN = (_T.UNCOND, _T.CALL, _T.RET)
_NEEDS_BRANCH = frozenset({*ALWAYS_TAKEN, _T.COND, _T.IND, _T.IND_CALL})
_LONGEST = 1 << 24


class Span(NamedTuple):
    """The instructions from one branch's target to the next taken branch.

    `branch` is None at a gap. With an `error`, the instructions are those known before it.

    `last_type` is that of the last instruction, if it is a branch.
    """

    start: int
    sizes: bytes
    code: bytes
    branch: Branch | None
    last_type: BranchType | None
    error: str
    table: ProcessImage
    space: Space

    @property
    def end(self) -> int:
        return self.start + len(self.code)

    @property
    def addresses(self) -> list[int]:
        return list(accumulate(self.sizes, initial=self.start))[:-1]

    def part(self, first: int, last: int) -> "Span":
        """Some of the instructions. Only a part that reaches the end has the branch."""
        low, high = sum(self.sizes[:first]), sum(self.sizes[:last])
        part = self._replace(
            start=self.start + low, sizes=self.sizes[first:last], code=self.code[low:high]
        )
        if last >= len(self.sizes):
            return part
        return part._replace(branch=None, last_type=None, error="")


def walk(table: ProcessImage, start: int, branch: Branch | None, end: int = 0) -> Span:
    """The span from `start` through a branch, or without one, up to `end`."""
    reached = branch.target if branch else start
    if reached in NOT_ADDRESSES and table.has_faulting_branches:
        # A branch to no address faults at the branch, which so has not run.
        start, end, branch = (start, branch.source, None) if branch else (end, end, None)
    kind = branch.type if branch else None
    through = kind is not None and kind not in INTERRUPTIONS
    limit = branch.source + through if branch else end
    at, sizes, code, last_type, error = start, bytearray(), bytearray(), None, ""
    if not through <= limit - start < _LONGEST:
        limit, error = start, _mismatch(table, start, limit - through)
    while at < limit:
        block = table.block(at)
        if block is None:
            error = table.explain(at)
            break
        if block.end > limit:
            block = _shortened(block, at, limit)
        at, last_type = block.end, block.type
        sizes += block.sizes
        code += block.code
        if at < limit and last_type in ALWAYS_TAKEN and block.target != at:
            break
    if not error and limit > start:
        is_there = at - through * sizes[-1] == limit - through
        if not is_there or (kind in _NEEDS_BRANCH and last_type is None):
            error = _mismatch(table, start, limit - through)
            return Span(start, b"", b"", branch, None, error, table, table.space)
    return Span(start, bytes(sizes), bytes(code), branch, last_type, error, table, table.space)


def _shortened(block: DecodedBlock, start: int, limit: int) -> DecodedBlock:
    """The instructions that start below `limit`."""
    if block.end - block.sizes[-1] < limit:
        return block
    count = size = 0
    while start + size < limit:
        size += block.sizes[count]
        count += 1
    return DecodedBlock(block.code[:size], block.sizes[:count], start + size)


def _mismatch(table: ProcessImage, start: int, end: int) -> str:
    where = table.space.dso(start).decode()
    return f"the code at {start:#x} in {where} does not lead to {end:#x}: it is not what ran"

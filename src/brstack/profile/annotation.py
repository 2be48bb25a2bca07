"""A function's code as basic blocks, with what a profile says of each block and branch.

Counts come from ranges: a block ran once for each range that covers it, and its branch was taken
once for each range that ends there. A stack of N branches has only N - 1 ranges, so rates compare
ranges with ranges, and branches with branches.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from brstack.arch.instruction import Instruction, InstructionDecoder
from brstack.model import branch
from brstack.model.branch import INTERRUPTIONS, BranchType, type_number
from brstack.model.errors import FormatError, UnsupportedError
from brstack.profile.counts import SOURCE, TARGET
from brstack.profile.functions import Function, FunctionProfile, FunctionStats
from brstack.profile.symbolizer import type_name
from brstack.symbols.sources import SourceFiles
from brstack.util.rows import ALL_BITS, Rows

_T = BranchType
CONDITIONAL = frozenset(kind.name for kind in (_T.COND, _T.COND_CALL, _T.COND_RET))
JUMPS = frozenset(kind.name for kind in branch.JUMPS)
_NEVER_FALL_THROUGH = frozenset({_T.UNCOND, _T.IND, _T.CALL, _T.IND_CALL, _T.RET})
_RELATIVE_OPERAND = re.compile(r"(-?(?:0x[0-9a-f]+|\d))\(%rip\)")
_LARGEST_FUNCTION = 4 << 20
# Assembly code may fall into a function from an entry point that lies this far before it.
_LONGEST_RUN_UP = 4096


class SourceLine(NamedTuple):
    """The line of source that an instruction was compiled from.

    `inlined` names the function that the line belongs to, if that is not the annotated one.
    """

    file: str
    line: int
    text: str | None
    inlined: str | None


class Statement(NamedTuple):
    """One instruction, at its ELF address."""

    address: int
    size: int
    text: str
    source: SourceLine | None


class BranchTarget(NamedTuple):
    """One place that a branch led to.

    `times` counts recorded branches. `address` is None outside the annotated function.
    `place` is the profile's own binary number and offset.
    """

    name: str
    address: int | None
    times: int
    place: tuple[int, int]


class BlockExit(NamedTuple):
    """The branch that ends a block. A direct one has its target even if it was never taken.

    `mispredicts` is out of `recorded`. `cycles` is the sum over the ranges that ended here.
    """

    type: str
    is_direct: bool
    taken: int
    recorded: int
    mispredicts: int
    cycles: int
    targets: list[BranchTarget]


class BasicBlock(NamedTuple):
    """Instructions that all ran the same number of `times`."""

    times: int
    instructions: list[Statement]
    exit: BlockExit | None

    @property
    def address(self) -> int:
        return self.instructions[0].address

    @property
    def taken_rate(self) -> float | None:
        """From 0 to 1, for a conditional branch that was reached."""
        if self.exit and self.exit.type in CONDITIONAL and self.times:
            return self.exit.taken / self.times
        return None


class Annotation(NamedTuple):
    """A function's basic blocks, with their counts.

    `share` is of all the recorded branches. `ignored` ranges could not have run in this code.
    """

    name: str
    path: str
    share: float
    calls: int
    blocks: list[BasicBlock]
    ignored: int

    @property
    def executed(self) -> int:
        """The instructions that were seen to run."""
        return sum(block.times * len(block.instructions) for block in self.blocks)


class Annotator:
    """Disassembles functions, and lays a profile's counts on their basic blocks."""

    def __init__(self, functions: FunctionProfile, sources: SourceFiles) -> None:
        self.functions, self.sources = functions, sources

    def __call__(self, stats: FunctionStats) -> Annotation:
        function, profile = stats.function, self.functions.profile
        name, image = (
            self.functions.name(function),
            self.functions.symbolizer.image(function.binary),
        )
        decoder = self.functions.symbolizer.decoder(function.binary)
        obstacle = self.obstacle(function)
        if obstacle or not decoder or not image.code(function.start, 1):
            what = name if function.end else "the code"
            raise UnsupportedError(f"cannot annotate {what}: {obstacle or image.why_no_code()}")
        parts = self.functions.parts(function)
        if sum(part.end - part.start for part in parts) > _LARGEST_FUNCTION:
            raise UnsupportedError(f"cannot annotate {name}: it is over 4 MiB long")
        codes = []
        for part in parts:
            ranges = _rows_in(self._ranges, part, _LONGEST_RUN_UP)
            codes.append(_Code(self, part, parts, decoder, ranges, _rows_in(self._edges, part)))
        jumps = [exit for code in codes for exit in code.exits.values() if exit.type in JUMPS]
        heads = {target.address for jump in jumps for target in jump.targets}
        blocks = [block for code in codes for block in code.blocks(heads)]
        share = stats.branches / max(profile.branches, 1)
        ignored = sum(code.ignored for code in codes)
        return Annotation(name, image.path, share, stats.calls, blocks, ignored)

    def obstacle(self, function: Function) -> str | None:
        """Why a function cannot be annotated, as far as that shows without decoding it."""
        image = self.functions.symbolizer.image(function.binary)
        if not self.functions.profile.contiguous:
            return (
                "block counts need every taken branch, and this recording was filtered: "
                "record with -b"
            )
        if not image.elf:
            return None if image.code(function.start, 1) else image.why_no_code()
        if not image.elf.processor:
            return f"the processor of {image.path} is unknown"
        if function.end <= function.start:
            return f"{image.path} has no symbols or unwind tables for this code"
        return None

    @cached_property
    def _ranges(self) -> Rows:
        return self.functions.profile.ranges().sorted("binary", "start")

    @cached_property
    def _edges(self) -> Rows:
        edges, sums = self.functions.profile.with_sources(), ("count", "mispredicts")
        return edges[*SOURCE, *TARGET, "detail", *sums].summing(*sums).sorted(*SOURCE, *TARGET)


def _rows_in(rows: Rows, function: Function, margin: int = 0) -> list[tuple[int, ...]]:
    """Of sorted rows that begin with a binary and an offset. The binary is left off."""
    binaries, offsets = rows.words[:: rows.width], rows.words[1 :: rows.width]
    own = bisect_left(binaries, function.binary), bisect_right(binaries, function.binary)
    first = bisect_left(offsets, function.start - margin, *own)
    last = bisect_left(offsets, function.end, *own)
    return [row[1:] for row in rows.take(Rows.of(range(first, last)))]


class _Code:
    """The instructions of one of a function's `parts`, by offset, and the counts on them."""

    def __init__(
        self,
        annotator: Annotator,
        function: Function,
        parts: list[Function],
        decoder: InstructionDecoder,
        ranges: list[tuple[int, ...]],
        edges: list[tuple[int, ...]],
    ) -> None:
        self._functions, self._sources = annotator.functions, annotator.sources
        self._function, self._parts, self._decoder = function, parts, decoder
        self._image = self._functions.symbolizer.image(function.binary)
        self._shift = self._functions.address(function.binary, function.start) - function.start
        ranges = [each for each in ranges if each[1] >= function.start]
        known = {each[0] for each in (*ranges, *edges)}
        start = min(known | {function.start})
        self._instructions = dict(self._decode(start, sorted({*known, function.start, ALL_BITS})))
        self._targets: defaultdict[int, Counter[tuple[int, int]]] = defaultdict(Counter)
        self._mispredicts: Counter[int] = Counter()
        self._interrupted: Counter[int] = Counter()
        self._add_edges(edges)
        self._times: dict[int, int] = {}
        self._taken: Counter[int] = Counter()
        self._cycles: Counter[int] = Counter()
        self.ignored = 0
        self._add_ranges(ranges)
        self.exits = {at: self._exit(at) for at, (it, _) in self._instructions.items() if it.type}

    def blocks(self, heads: set[int | None]) -> list[BasicBlock]:
        """`heads` are the addresses that jumps lead to."""
        blocks: list[BasicBlock] = []
        for offset in self._instructions:
            if offset < self._function.start:
                continue
            statement, times = self._statement(offset), self._times[offset]
            last = blocks[-1] if blocks else None
            if not last or last.exit or last.times != times or statement.address in heads:
                blocks.append(BasicBlock(times, [], None))
            blocks[-1].instructions.append(statement)
            if offset in self.exits:
                blocks[-1] = blocks[-1]._replace(exit=self.exits[offset])
        return blocks

    def _decode(
        self, offset: int, known: list[int]
    ) -> Iterator[tuple[int, tuple[Instruction, bytes]]]:
        """Starts afresh at each `known` instruction, since code may hold data, or skip a prefix."""
        longest, following = self._decoder.longest_instruction, 0
        while offset < self._function.end:
            while known[following] <= offset:
                following += 1
            code = self._image.code(offset, longest)
            found = self._decoder.decode(code, self._address(offset)) or Instruction(1)
            yield offset, (found, code)
            offset = min(offset + found.size, known[following]) if code else known[following]

    def _add_edges(self, edges: list[tuple[int, ...]]) -> None:
        fitting = unfitting = 0
        for source, binary, target, flags, count, mispredicts in edges:
            found = self._instructions[source][0]
            is_elsewhere = found.target is not None and (
                binary != self._function.binary or found.target != self._address(target)
            )
            if found.type is not None and not is_elsewhere:
                fitting += count
                self._targets[source][binary, target] += count
                self._mispredicts[source] += mispredicts
                continue
            self._interrupted[source] += count
            # Where no type was saved, an interrupt is known by where it leads.
            is_to_user = binary and not self._functions.profile.binaries[binary].in_kernel
            if is_to_user and type_number(flags) not in INTERRUPTIONS:
                unfitting += count
        if unfitting > fitting and not self._image.binary.in_kernel:
            raise FormatError(
                f"{self._image.path} is not the code that ran: most of the recorded branches in "
                f"{self._functions.name(self._function)} are not in it; give that build with "
                "--binary or --symfs"
            )

    def _add_ranges(self, ranges: list[tuple[int, ...]]) -> None:
        offsets = list(self._instructions)
        # A call of the next instruction only fetches its address, and hardware leaves it out.
        stops = [
            offset
            for offset, (found, _) in self._instructions.items()
            if found.type in _NEVER_FALL_THROUGH
            and found.target != self._address(offset + found.size)
        ]
        changes: Counter[int] = Counter()
        for start, end, count, cycles in ranges:
            last = offsets[bisect_right(offsets, end) - 1]
            stop = bisect_left(stops, start)
            if stop < len(stops) and stops[stop] < last:
                self.ignored += count * (start >= self._function.start)
                continue
            changes[start] += count
            changes[last + 1] -= count
            self._taken[end] += count
            self._cycles[end] += cycles
        times, previous = 0, -1
        for offset in offsets:
            times += changes[offset] + changes[previous + 1] * (previous + 1 < offset)
            # An interrupted instruction runs only after the return from the interrupt.
            put_off = min(self._taken[offset], self._interrupted[offset])
            self._taken[offset] -= put_off
            self._times[offset], previous = times - put_off, offset

    def _exit(self, offset: int) -> BlockExit:
        found, binary = self._instructions[offset][0], self._function.binary
        seen = self._targets.get(offset, Counter())
        if found.target is not None:
            seen = Counter({(binary, (found.target - self._shift) & ALL_BITS): seen.total()})
        return BlockExit(
            type_name(found.type or 0),
            found.target is not None,
            self._taken[offset],
            seen.total(),
            self._mispredicts[offset],
            self._cycles[offset],
            [self._target(*place, times) for place, times in seen.most_common()],
        )

    def _target(self, binary: int, offset: int, times: int) -> BranchTarget:
        own = self._function
        is_inside = binary == own.binary and any(p.start <= offset < p.end for p in self._parts)
        name = self._functions.place_name(binary, offset, own.binary)
        address = self._address(offset) if is_inside else None
        return BranchTarget(name, address, times, (binary, offset))

    def _statement(self, offset: int) -> Statement:
        (found, code), address = self._instructions[offset], self._address(offset)
        source = None
        if frames := self._image.frames(offset):
            function, file, line, *_ = frames[0]
            binary = self._image.elf.name if self._image.elf else ""
            inlined = function if frames[1:] else None
            source = SourceLine(file, line, self._sources.line(file, line, binary), inlined)
        text = self._decoder.text(code, address)
        if relative := _RELATIVE_OPERAND.search(text):
            text += self._data_name(address + found.size + int(relative[1], 0))
        return Statement(address, found.size, text, source)

    def _data_name(self, address: int) -> str:
        for segment in self._image.elf.segments if self._image.elf else ():
            offset = address - segment.address + segment.offset
            if 0 <= address - segment.address < segment.memory_size and offset <= ALL_BITS:
                binary = self._function.binary
                name = self._functions.place_name(binary, offset, binary)
                return f"  # {hex(address) if name.startswith('0x') else name}"
        return ""

    def _address(self, offset: int) -> int:
        return (offset + self._shift) & ALL_BITS

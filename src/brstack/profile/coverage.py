"""Which lines, functions and branches of a binary ran, and how often, from an exact profile."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

from brstack.arch.instruction import Instruction, InstructionDecoder
from brstack.execution.costs.functions import Function, Functions
from brstack.model.branch import CALLS, BranchType
from brstack.profile.counts import SOURCE, TARGET, Profile
from brstack.symbols.demangle import printable_bytes
from brstack.symbols.image import Image
from brstack.symbols.lines import LineTable, Row
from brstack.util.rows import Rows

_T = BranchType
_CONDITIONAL = (_T.COND, _T.COND_CALL, _T.COND_RET)
_NEVER_FALL_THROUGH = (_T.UNCOND, _T.IND, _T.RET)
_NO_JUMPS: Counter[int] = Counter()
_NO_ROW = Row(0, 0, "", 0, 0)
_Line = tuple[str, int]


class FileCoverage:
    """One source file's counts. Copies of its code add up, as a template's instances do."""

    def __init__(self) -> None:
        self.lines: Counter[int] = Counter()
        # By the line that declares it, and its name.
        self.functions: Counter[tuple[int, str]] = Counter()
        # By the line, and the branch's number among that line's.
        self.reached: Counter[tuple[int, int]] = Counter()
        self.taken: Counter[tuple[int, int]] = Counter()


class _Block(NamedTuple):
    """Instructions that ran equally often, and that no jump enters or leaves in the middle."""

    start: int
    last: int
    times: int
    exit: Instruction | None
    lines: set[_Line]


class BinaryCoverage:
    """Lays a profile's counts on a binary's line table. All places are ELF addresses.

    `number` is the binary's in the profile, or None if it never ran.
    """

    def __init__(
        self,
        profile: Profile,
        number: int | None,
        image: Image,
        table: LineTable,
        decoder: InstructionDecoder,
    ) -> None:
        self._image, self._table, self._decoder = image, table, decoder
        self._functions, self._shifts = Functions(image), list(image.shifts)
        changes: Counter[int] = Counter()
        self._jumps: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self._taken: Counter[int] = Counter()
        if number is not None:
            ranges = _rows_of(profile.ranges(), "binary", number)
            for start, end, count in self._by_address(ranges, "start", "end"):
                changes[start] += count
                changes[end + 1] -= count
            edges = _rows_of(profile.branch_counts(), SOURCE[0], number)
            for source, count in self._by_address(edges, SOURCE[1]):
                self._taken[source] += count
            inner = _rows_of(edges, TARGET[0], number)
            for source, target, count in self._by_address(inner, SOURCE[1], TARGET[1]):
                self._jumps[source][target] += count
        self._steps = sorted(changes)
        self._times = [0, *accumulate(map(changes.__getitem__, self._steps))]

    def add_to(self, files: defaultdict[str, FileCoverage]) -> None:
        by_function: defaultdict[Function, list[Row]] = defaultdict(list)
        for row in self._table.rows():
            if row.line and (offset := self._offset(row.start)) is not None:
                by_function[self._functions.at(offset)].append(row)
        for function, rows in by_function.items():
            self._add_function(function, sorted(rows, key=attrgetter("start")), files)

    def _add_function(
        self, function: Function, rows: list[Row], files: defaultdict[str, FileCoverage]
    ) -> None:
        entry = None if function.start is None else self._image.address_of(function.start)
        frames = self._table.frames(entry) if entry is not None else []
        declared = (frames[-1].file, frames[-1].first_line or frames[-1].line) if frames else None
        # As in gcov, a function's first line is the one with its name, and not its opening brace.
        first = (row for row in rows if row.start == entry and declared and row[2:4] >= declared)
        brace = next(first, _NO_ROW)[2:]
        if not (rows := [row for row in rows if row.start < row.end]):
            return
        instructions = [list(self._instructions(row)) for row in rows]
        places = [declared if row[2:] == brace else (row.file, row.line) for row in rows]
        if self._ends_with_brace(rows, instructions[-1]):
            places = [None if place == places[-1] else place for place in places]
        blocks, branches = self._blocks(instructions, _without_closing_jumps(instructions, places))
        if declared and blocks and blocks[0].start == entry:
            blocks[0].lines.add(declared)
        flows = self._forward_flows(blocks)
        for block, onward in zip(blocks, flows, strict=True):
            for file, line in block.lines:
                # Going on within a line does not run it again, but looping back does.
                within = sum(count for other, count in onward if (file, line) in other.lines)
                files[file].lines[line] += max(block.times - within, 0)
        for (file, line), addresses in branches.items():
            for index, address in enumerate(addresses):
                files[file].reached[line, index] += self._times_at(address)
                files[file].taken[line, index] += self._taken[address]
        if declared and entry is not None and function.symbol:
            loops = sum(self._jumps_from(block)[entry] for block in blocks)
            name = printable_bytes(self._image.symbols.mangled(function.symbol)).decode()
            files[declared[0]].functions[declared[1], name] += self._times_at(entry) - loops

    def _ends_with_brace(self, rows: list[Row], end: list[tuple[int, Instruction | None]]) -> bool:
        """GCC gives an epilogue the closing brace's line, which gcov omits after a `return`."""
        last = rows[-1]
        if len(rows) == 1 or not end or not end[-1][1] or end[-1][1].type != _T.RET:
            return False
        later = {(row.line, row.column) for row in rows if row[2:4] >= last[2:4]}
        is_alone = last.column and later == {(last.line, last.column)}
        return bool(is_alone) and self._table.is_gcc_function_with_result(last.start)

    def _blocks(
        self, rows: list[list[tuple[int, Instruction | None]]], places: list[_Line | None]
    ) -> tuple[list[_Block], dict[_Line, list[int]]]:
        """Also gives each line's conditional branches."""
        heads = {
            target
            for row in rows
            for address, found in row
            if found and found.type not in CALLS
            for target in self._jumps.get(address, ())
        }
        blocks: list[_Block] = []
        branches = defaultdict(list)
        for row, place in zip(rows, places, strict=True):
            for address, found in row:
                times = self._times_at(address)
                if blocks and not blocks[-1].exit and blocks[-1].times == times:
                    start, _, _, _, lines = blocks[-1]
                    if address in heads:
                        start, lines = address, set()
                    else:
                        blocks.pop()
                else:
                    start, lines = address, set()
                exit = found if found and found.type not in CALLS else None
                blocks.append(_Block(start, address, times, exit, lines))
                if place:
                    lines.add(place)
                    if found and found.type in _CONDITIONAL:
                        branches[place].append(address)
        return blocks, branches

    def _forward_flows(self, blocks: list[_Block]) -> list[list[tuple[_Block, int]]]:
        """For each block, how often it led to each later one."""
        by_start = {block.start: block for block in blocks}
        flows: list[list[tuple[_Block, int]]] = [[] for _ in blocks]
        entered: Counter[int] = Counter()
        for block, onward in zip(blocks, flows, strict=True):
            for target, count in self._jumps_from(block).items():
                entered[target] += count
                if target > block.last and target in by_start:
                    onward.append((by_start[target], count))
        for (block, following), onward in zip(pairwise(blocks), flows, strict=False):
            if block.times and not (block.exit and block.exit.type in _NEVER_FALL_THROUGH):
                left = block.times - (self._taken[block.last] if block.exit else 0)
                onward.append((following, min(left, following.times - entered[following.start])))
        return flows

    def _jumps_from(self, block: _Block) -> Counter[int]:
        is_jump = block.times and block.exit and block.exit.type != _T.RET
        return self._jumps.get(block.last, _NO_JUMPS) if is_jump else _NO_JUMPS

    def _instructions(self, row: Row) -> Iterator[tuple[int, Instruction | None]]:
        """Each branch, and enough of the other instructions to show each change of the count."""
        offset = self._offset(row.start) or 0
        code = self._image.code(offset, row.end - row.start + self._decoder.longest_instruction)
        steps = self._steps
        changes = bisect_left(steps, row.end) > bisect_right(steps, row.start)
        at, longest = 0, self._decoder.longest_instruction
        is_first = True
        while at < min(row.end - row.start, len(code)):
            found = self._decoder.decode(code[at : at + longest], row.start + at) or Instruction(1)
            is_branch = found.type is not None
            if is_branch or is_first or changes:
                yield row.start + at, found if is_branch else None
            at, is_first = at + found.size, is_branch

    def _times_at(self, address: int) -> int:
        return self._times[bisect_right(self._steps, address)]

    def _offset(self, address: int) -> int | None:
        for start, size, shift in self._shifts:
            if 0 <= (address - shift) % 2**64 - start < size:
                return (address - shift) % 2**64
        return None

    def _by_address(self, rows: Rows, *columns: str) -> Rows:
        return Rows.join(rows[columns].shifted(self._image.shifts), rows["count"])


def _without_closing_jumps(
    rows: list[list[tuple[int, Instruction | None]]], places: list[_Line | None]
) -> list[_Line | None]:
    """The jump that ends a body gets the line of its `if` or its loop, but does not run that."""
    kept: list[_Line | None] = []
    seen: set[_Line | None] = set()
    for row, (before, place) in zip(rows, pairwise([None, *places]), strict=True):
        is_jump = len(row) == 1 and row[0][1] and row[0][1].type == _T.UNCOND
        is_closing = is_jump and place and before and place < before and place in seen
        kept.append(None if is_closing else place)
        seen.add(place)
    return kept


def _rows_of(rows: Rows, column: str, binary: int) -> Rows:
    return rows.where(rows[column].equals(binary))

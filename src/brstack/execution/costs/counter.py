# cython: boundscheck=False
"""The loop over a trace's branches: counts the edges, and times the calls in instructions."""

from collections.abc import Callable

import cython
from cython.cimports.brstack.execution.costs.stack import (
    CALL,
    FORWARD,
    RETURN,
    Known,
    Meaning,
    Stack,
    Step,
    Tally,
    close_calls,
    follow_usual,
    open_call,
)
from cython.cimports.brstack.formats.trace.edges import LONGEST_RUN, NUMBERS
from cython.cimports.brstack.model.layout import Bytes, Entry, Header
from cython.cimports.brstack.stream.log_cursor import LogCursor, cursor_at
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start, new_bytes, unlikely
from cython.cimports.brstack.util.memo import Memo, claim, clear, find, release
from cython.cimports.libc.stdint import int64_t, uint64_t

from brstack.execution.costs import flow
from brstack.execution.costs.flow import Flow
from brstack.execution.costs.open_calls import OpenCalls
from brstack.formats.trace.decoder import ChunkDecoder
from brstack.formats.trace.packed import PackedRuns
from brstack.model import runs
from brstack.model.branch import TYPE_BITS
from brstack.stream.pieces import Piece
from brstack.symbols.blocks import ProcessImage

_TYPE_BITS = cython.declare(uint64_t, TYPE_BITS)
_STARTS = cython.declare(uint64_t, runs.STARTS)
_STOPS = cython.declare(uint64_t, runs.STOPS)
_CODE_32 = cython.declare(uint64_t, runs.CODE_32)
_BEGINS = cython.declare(uint64_t, flow.BEGINS)
_ENDS = cython.declare(uint64_t, flow.ENDS)
_ANYWHERE = cython.declare(uint64_t, flow.ANYWHERE)
_MOST_KEPT = cython.declare(uint64_t, 1 << 19)


@cython.final
@cython.cclass
class EdgeCounter:
    """Takes runs, and follows them with a partial stack. `clock` runs on through all threads."""

    clock = cython.declare(uint64_t, visibility="readonly")
    _calls: OpenCalls
    _stack: cython.pointer[Stack]
    _flow: Flow
    _table: ProcessImage
    _owner: uint64_t
    _generation: uint64_t
    _memo: Memo
    # For each branch of a chunk's table: its Tally, and its Known. An indirect call's has the first
    # target that it had, and a return's has none. `_used` lists those that have been filled in.
    _tallies: bytearray
    _known: bytearray
    _used: list[int]
    _picked: bytearray

    def __init__(self, flow: Flow) -> None:
        self._flow, self._calls = flow, OpenCalls(flow, is_partial=True)
        address: cython.size_t = self._calls.address
        self._stack = cython.cast(cython.pointer[Stack], address)
        self._tallies = bytearray(NUMBERS * cython.sizeof(Tally))
        self._known, self._used = bytearray(NUMBERS * cython.sizeof(Known)), []
        self._picked = bytearray(8 * (LONGEST_RUN + 1))
        clear(cython.address(self._memo))

    def __dealloc__(self) -> None:
        release(cython.address(self._memo))

    def enter(self, table: ProcessImage) -> None:
        """Says whose code the next branches are in. Call it again after any event."""
        owner: uint64_t = table.key << 32 ^ table.space.key
        outdated = self._flow.outdated(table)
        self._calls.prepare(0)
        is_spent = self._generation != self._flow.generation or self._memo.used > _MOST_KEPT
        if is_spent:
            self.finish()
        for source, target, flags, its_owner in outdated:
            self._forget(self._find(source, target, flags, its_owner))
        if outdated or owner != self._owner:
            self.end_chunk()
        self._table, self._owner, self._generation = table, owner, self._flow.generation

    def end_chunk(self) -> None:
        """Adds the tallies to the flow's sums. Call it before a chunk with another table."""
        tallies = cython.cast(cython.pointer[Tally], bytearray_start(self._tallies))
        known = cython.cast(cython.pointer[Known], bytearray_start(self._known))
        self._calls.prepare(0)
        number: uint64_t
        for number in self._used:
            self._stack[0].sums[known[number].meaning.edge].count += tallies[number].count
            tallies[number].advance = tallies[number].count = tallies[number].is_plain = 0
            known[number].times = 0
        self._used.clear()

    def count_packed(self, runs: PackedRuns, takes: Callable[[int, int, int], bool]) -> None:
        """`takes` is told the pid, tid and flags of each run that begins another thread's turn."""
        assert runs.decoder is not None
        if not runs.first:
            self.end_chunk()
        while runs.decoder.runs < runs.last:
            self._count_runs(runs.decoder.read_packed(runs.last), runs.decoder, takes)

    def _count_runs(
        self, headers: bytes, decoder: ChunkDecoder, takes: Callable[[int, int, int], bool]
    ) -> None:
        log, edges = decoder.log, decoder.edges
        table = cython.cast(cython.pointer[Entry], bytearray_start(edges))
        first = cython.cast(cython.pointer[Header], bytes_start(headers))
        is_taken: cython.bint = False
        index: uint64_t
        for index in range(len(headers) // cython.sizeof(Header)):
            run = first + index
            if not index or not _is_same_thread(run, first + (index - 1)):
                is_taken = takes(run[0].pid, run[0].tid, run[0].flags)
            if is_taken:
                cursor = cursor_at(cython.cast(cython.size_t, bytearray_start(log)), run)
                self._calls.prepare(run[0].count + 2)
                self._count(run[0].addr, run[0].addr, _BEGINS, run[0].flags & _STARTS != 0)
                self._count_log(cursor, run[0].count, table)
                self._count(run[0].ip, run[0].ip, _ENDS, run[0].flags & _STOPS != 0)

    def finish(self) -> None:
        """Brings the flow's sums up to date, and forgets what is known."""
        self.end_chunk()
        index: uint64_t
        for index in range(self._memo.mask + 1):
            self._forget(cython.cast(cython.pointer[Known], self._memo.cells + index))
        clear(cython.address(self._memo))

    def count_piece(self, piece: Piece) -> None:
        entries: Bytes = piece.entries
        entry = cython.cast(cython.pointer[Entry], cython.address(entries[0]))
        count: uint64_t = len(entries) // cython.sizeof(Entry)
        self._calls.prepare(count + 2)
        self._count(piece.start, piece.start, _BEGINS, piece.flags & _STARTS != 0)
        index: uint64_t
        for index in range(count):
            flags: uint64_t = entry[index].flags & _TYPE_BITS
            self._count(entry[index].source, entry[index].target, flags, True)
        self._count(piece.end, piece.end, _ENDS, piece.flags & _STOPS != 0)

    def take_left_over(self) -> bytes:
        return self._calls.take_left_over()

    def renumbered(self, steps: bytes) -> bytearray:
        """Another counter's steps, with this one's numbers for their edges and functions."""
        result = bytearray(steps)
        step = cython.cast(cython.pointer[Step], bytearray_start(result))
        index: uint64_t
        for index in range(len(steps) // cython.sizeof(Step)):
            known = self._look_up(step[index].source, step[index].target, step[index].flags)
            step[index].meaning.edge = known[0].meaning.edge
            step[index].meaning.function = known[0].meaning.function
            step[index].meaning.landing = known[0].meaning.landing
        return result

    @cython.cfunc
    def _count_log(
        self, log: LogCursor, count: uint64_t, edges: cython.pointer[Entry]
    ) -> cython.int:
        """The first loop has no branch to mispredict, and leaves few branches to the second."""
        tallies = cython.cast(cython.pointer[Tally], bytearray_start(self._tallies))
        table = cython.cast(cython.pointer[Known], bytearray_start(self._known))
        picked = cython.cast(cython.pointer[int64_t], bytearray_start(self._picked))
        # What the plain branches add to the clock. Its low 17 bits are free to hold a site.
        advance: int64_t = 0
        plain: uint64_t = 0
        index: uint64_t
        site: uint64_t
        for index in range(count):
            site = log.site[index] % (2 * NUMBERS)
            tally = tallies + (site >> 1)
            tally[0].count += 1
            advance += tally[0].advance
            picked[index - plain] = advance | site
            plain += tally[0].is_plain
        stack = self._stack
        # The clock, but for the plain branches.
        partial: uint64_t = self.clock
        for index in range(count - plain):
            site = picked[index] & 2 * NUMBERS - 1
            known = table + (site >> 1)
            if unlikely(not known[0].times):
                self._learn(site, edges + (site >> 1), log.target[0])
            target: uint64_t = log.target[0] if site & 1 else known[0].target
            log.target += site & 1
            if target != known[0].target:
                caller: uint64_t = stack[0].frames[stack[0].top].caller
                made = cython.address(stack[0].frames[caller].step)
                is_back: cython.bint = target == made[0].source + made[0].meaning.size
                if known[0].meaning.move == RETURN and is_back and made[0].meaning.size:
                    # The call knows where this leads, which spares the memo.
                    partial -= known[0].skipped
                    stack[0].sums[made[0].meaning.edge].returns += 1
                    close_calls(stack, caller - 1, partial + (picked[index] >> 17))
                    partial += made[0].meaning.back
                    continue
                tallies[site >> 1].count -= 1
                source: uint64_t = known[0].source
                flags: uint64_t = known[0].flags & _TYPE_BITS
                known = self._find(source, target, flags, self._owner)
                if unlikely(not known[0].times):
                    known = self._look_up(source, target, flags)
                known[0].times += 1
            partial -= known[0].skipped
            if known[0].meaning.move:
                self._follow(known, partial + (picked[index] >> 17))
            partial += known[0].added
        self.clock = partial + (advance >> 17)
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def _forget(self, known: cython.pointer[Known]) -> cython.void:
        if known[0].times:
            self._stack[0].sums[known[0].meaning.edge].count += known[0].times - 1
            known[0].times = 0

    @cython.cfunc
    def _learn(self, site: uint64_t, edge: cython.pointer[Entry], target: uint64_t) -> cython.int:
        known = cython.cast(cython.pointer[Known], bytearray_start(self._known)) + (site >> 1)
        tally = cython.cast(cython.pointer[Tally], bytearray_start(self._tallies)) + (site >> 1)
        flags: uint64_t = edge[0].flags & _TYPE_BITS
        known[0] = self._look_up(edge[0].source, target if site & 1 else edge[0].target, flags)[0]
        if site & 1 and known[0].meaning.move not in (CALL, FORWARD):
            known[0] = self._look_up(edge[0].source, ~cython.cast(uint64_t, 0), flags | _ANYWHERE)[
                0
            ]
        self._used.append(site >> 1)
        if not site & 1 and not known[0].meaning.move:
            tally[0].is_plain = True
            tally[0].advance = (cython.cast(int64_t, known[0].added) - known[0].skipped) * (1 << 17)
        return 0

    @cython.cfunc
    @cython.inline
    def _count(
        self, source: uint64_t, target: uint64_t, flags: uint64_t, may_move: cython.bint
    ) -> cython.int:
        known = self._look_up(source, target, flags)
        known[0].times += 1
        self.clock -= known[0].skipped
        if may_move and known[0].meaning.move:
            self._follow(known, self.clock)
        self.clock += known[0].added
        return 0

    @cython.cfunc
    @cython.inline
    @cython.exceptval(-1)
    def _follow(self, known: cython.pointer[Known], clock: uint64_t) -> cython.int:
        if known[0].meaning.move != CALL:
            return self._follow_other(known, clock)
        step = Step(clock, known[0].source, known[0].target, known[0].flags, known[0].meaning)
        open_call(self._stack, cython.address(step), self._stack[0].top + 1)
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def _follow_other(self, known: cython.pointer[Known], clock: uint64_t) -> cython.int:
        step = Step(clock, known[0].source, known[0].target, known[0].flags, known[0].meaning)
        if not follow_usual(self._stack, cython.address(step)):
            start = cython.cast(cython.p_char, cython.address(step))
            self._calls.follow_unusual(new_bytes(start, cython.sizeof(Step)))
        return 0

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _find(
        self, source: uint64_t, target: uint64_t, flags: uint64_t, owner: uint64_t
    ) -> cython.pointer[Known]:
        cell = find(cython.address(self._memo), source, target, flags, owner)
        return cython.cast(cython.pointer[Known], cell)

    @cython.cfunc
    @cython.inline
    def _look_up(
        self, source: uint64_t, target: uint64_t, flags: uint64_t
    ) -> cython.pointer[Known]:
        known = self._find(source, target, flags, self._owner)
        return known if known[0].times else self._resolve(source, target, flags)

    @cython.cfunc
    def _resolve(
        self, source: uint64_t, target: uint64_t, flags: uint64_t
    ) -> cython.pointer[Known]:
        found = self._flow.resolve(self._table, (source, target, flags, self._owner))
        self._calls.prepare(0)
        cell = claim(cython.address(self._memo), source, target, flags, self._owner)
        known = cython.cast(cython.pointer[Known], cell)
        known[0].skipped, known[0].added = found.skipped, found.added
        known[0].meaning = Meaning(
            found.edge, found.function, found.back, found.move, found.landing, found.size
        )
        known[0].times = 1
        return known


@cython.cfunc
@cython.exceptval(check=False)
def _is_same_thread(one: cython.pointer[Header], other: cython.pointer[Header]) -> cython.bint:
    differs: uint64_t = (one[0].flags ^ other[0].flags) & _CODE_32
    return not (differs | one[0].pid ^ other[0].pid | one[0].tid ^ other[0].tid)

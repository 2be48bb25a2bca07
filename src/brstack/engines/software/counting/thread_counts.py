"""Counts what a thread's counters cannot: the ranges in which it was stopped."""

from array import array

from brstack.engines.common.counter import CountSink
from brstack.engines.software.backend import Registers, machine_code, state_translation
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.cache.view import CacheView
from brstack.engines.software.counting.totals import CountedRange, Totals
from brstack.engines.software.tracing.memory import Memory
from brstack.model.branch import Branch
from brstack.model.counts import Counts


class ThreadCounts:
    """Stands in for a thread's log.

    A thread that is taken out of the cache has an *open* range. It is closed where the thread goes
    back in, which may be a system call earlier or later, or else at a gap.
    """

    def __init__(
        self, pid: int, view: CacheView, area: ThreadArea, memory: Memory, sink: CountSink
    ) -> None:
        self._pid, self._view, self._area, self._memory, self._sink = pid, view, area, memory, sink
        self.pc: int | None = None
        # While the thread is in the cache, that one's sums.
        self._totals: Totals | None = None
        # The open range's start, and the code from there to just beyond the stop.
        self._start: int | None = None
        self._code = b""
        # Where the counters took over, if the range stays open for a call that may be made again.
        self._resumed = 0
        # The counter of a sigreturn that the thread has been told to make.
        self._returning = 0
        self._edges, self._ranges, self._pieces = array("Q"), array("Q"), array("Q")

    @property
    def backlog(self) -> int:
        return self._area[Slot.HEAD] - self._area[Slot.TAIL]

    def enter(self, totals: Totals, registers: Registers) -> None:
        self._totals, self._resumed, self.pc = totals, registers.pc, None
        if not registers.restarting:
            self.resume_at(registers.pc)

    def resume_at(self, pc: int) -> None:
        self._close(pc, self._pieces)

    def drain(self, most: int = layout.RING_SIZE) -> None:
        if self._totals and 0 < (backlog := self.backlog) <= layout.RING_SIZE:
            size = min(backlog, most)
            self._totals.take_evicted(self._area.address, self._area[Slot.TAIL], size)
            self._area[Slot.TAIL] += size

    def take_out(self, departure: state_translation.Departure, registers: Registers) -> None:
        assert self._totals
        if departure.has_branched and departure.counter in self._totals.pairs:
            self._area[departure.counter] += 1
        counted = self._leave(departure.counter)
        self.pc = pc = registers.pc
        if counted or pc != self._resumed:
            self._close(self._resumed, self._pieces)
        if counted is None:
            if self._start is None:
                self._open(pc, pc)
        elif not departure.has_branched or self._is_in_call(departure.counter, counted, pc):
            self._open(counted.start, pc)
        else:
            self._add_whole(counted, pc)
            self._open(pc, pc)
        self._returning = 0

    def add(self, branch: Branch) -> None:
        """Counts a branch that the thread took outside the cache."""
        if self._start is not None:
            _, *executed = machine_code.measure(self._code, branch.source + 1 - self._start)
            self._ranges.extend((self._start, branch.source, 1, *executed))
        self._edges.extend((*branch, 1))
        self._open(branch.target, branch.target)

    def return_from_handler(self) -> None:
        self._returning = state_translation.counter_at_rest(self._area)

    def mark_gap(self) -> None:
        if self._totals:
            self._take_out_unseen()
        if self.pc is not None:
            self._close(self.pc, self._ranges)
        self._start = None

    def flush(self) -> bool:
        """During a stop, an edge's target may be in a mapping that is yet to be announced."""
        if self._totals:
            self.finish()
        return False

    def finish(self) -> None:
        rows = self._edges, self._ranges, self._pieces
        if any(rows):
            self._sink.write_counts(Counts(self._pid, *(each.tobytes() for each in rows)))
            self._edges, self._ranges, self._pieces = array("Q"), array("Q"), array("Q")

    def unwind(self) -> None:
        """Counts have no stacks."""

    def not_before(self, time: int) -> None:
        """Counts have no times."""

    def _leave(self, counter: int) -> CountedRange | None:
        """The range that the thread was in, by its addresses."""
        assert self._totals
        self.drain()
        counted, self._totals = self._totals.range_at(counter), None
        if counted is None:
            return None
        start, end, after = map(self._view.address_of, (counted.start, counted.end, counted.after))
        return counted._replace(start=start, end=end, after=after)

    def _take_out_unseen(self) -> None:
        """It has left by itself, run exec or been killed, or is to be left asleep."""
        area = self._area
        counted = self._leave(state_translation.counter_at_rest(area))
        self._close(self._resumed, self._pieces)
        if counted and area[Slot.LEFT] and counted.is_system_call:
            self._open(counted.start, area[Slot.PC])
        elif counted and (area[Slot.LEFT] or (area[Slot.CALL] and counted.is_system_call)):
            self._add_whole(counted, area[Slot.PC])

    def _is_in_call(self, counter: int, counted: CountedRange, pc: int) -> bool:
        """A sigreturn that has been made may have led to that very instruction."""
        has_returned = counter == self._returning and not self._area[Slot.NEXT_PC]
        return counted.is_system_call and pc in (counted.end, counted.after) and not has_returned

    def _add_whole(self, counted: CountedRange, target: int) -> None:
        executed = 1, counted.instructions, counted.branches
        if counted.flags:
            self._edges.extend((counted.end, target, counted.flags, 1))
            self._ranges.extend((counted.start, counted.end, *executed))
        else:
            self._pieces.extend((counted.start, counted.after - 1, *executed))

    def _open(self, start: int, pc: int) -> None:
        size = min(max(pc - start, 0), machine_code.LONGEST_RANGE)
        self._start = start
        self._code = self._memory.read(start, size + machine_code.LONGEST_INSTRUCTION)

    def _close(self, pc: int, rows: "array[int]") -> None:
        start, self._start = self._start, None
        if start is not None:
            size, *executed = machine_code.measure(self._code, pc - start)
            if size:
                rows.extend((start, start + size - 1, 1, *executed))

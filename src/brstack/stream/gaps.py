# cython: boundscheck=False
"""Rewrites the gaps of a complete trace a batch at a time, for consumers that must be fast.

Intel PT has a gap at every system call, interrupt and filter boundary: as often as every few dozen
instructions. That is too often to hand each piece between two gaps to Python.
"""

from collections.abc import Iterable, Iterator

import cython
from cython.cimports.brstack.model.layout import Bytes, Entry, Header
from cython.cimports.brstack.util.bits import bytearray_start
from cython.cimports.cpython.bytearray import PyByteArray_Resize
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memcpy

from brstack.model import branch, runs
from brstack.model.events import Event
from brstack.model.runs import RunBatch

_STARTS = cython.declare(uint64_t, runs.STARTS)
_STOPS = cython.declare(uint64_t, runs.STOPS)
_CODE_32 = cython.declare(uint64_t, runs.CODE_32)
_CONTIGUOUS = cython.declare(uint64_t, runs.CONTIGUOUS)
_LOOKS_AHEAD = cython.declare(uint64_t, runs.LOOKS_AHEAD)
_TYPE_BITS = cython.declare(uint64_t, branch.TYPE_BITS)
_INTERRUPT = cython.declare(uint64_t, branch.BranchType.IRQ.flags)


@cython.final
@cython.cclass
class _Rewrite:
    """A batch's runs, and a new batch with room for two runs and three more entries for each."""

    given: cython.pointer[Header]
    given_entries: cython.pointer[Entry]
    size: uint64_t
    header_bytes: bytearray
    entry_bytes: bytearray
    entries: cython.pointer[Entry]
    # How many runs and entries the new batch has, and how many of the entries are in its runs.
    run_count: uint64_t
    count: uint64_t
    used: uint64_t

    def __init__(self, batch: RunBatch) -> None:
        headers: Bytes = batch.headers
        entries: Bytes = batch.entries
        self.given = cython.cast(cython.pointer[Header], cython.address(headers[0]))
        self.given_entries = cython.cast(cython.pointer[Entry], cython.address(entries[0]))
        self.size = len(batch)
        room: uint64_t = 0
        index: uint64_t
        for index in range(self.size):
            room += self.given[index].count + 3
        self.header_bytes, self.entry_bytes = bytearray(), bytearray()
        PyByteArray_Resize(self.header_bytes, 2 * self.size * cython.sizeof(Header))
        PyByteArray_Resize(self.entry_bytes, room * cython.sizeof(Entry))
        self.entries = cython.cast(cython.pointer[Entry], bytearray_start(self.entry_bytes))

    @cython.cfunc
    @cython.exceptval(check=False)
    def add(self, source: uint64_t, target: uint64_t, flags: uint64_t) -> cython.void:
        entry = self.entries + self.count
        entry[0].source, entry[0].target, entry[0].flags = source, target, flags
        self.count += 1

    @cython.cfunc
    @cython.exceptval(check=False)
    def copy_piece(self, index: uint64_t) -> uint64_t:
        """Adds the entries up to the next gap or thread. Returns the index of their last run."""
        while True:
            run = self.given + index
            size: uint64_t = run[0].count * cython.sizeof(Entry)
            memcpy(self.entries + self.count, self.given_entries + run[0].first, size)
            self.count += run[0].count
            if not self.goes_on(index) or run[0].flags & _STOPS or run[1].flags & _STARTS:
                return index
            index += 1

    @cython.cfunc
    @cython.exceptval(check=False)
    def goes_on(self, index: uint64_t) -> cython.bint:
        """Whether a run is followed by one of the same thread, in the same kind of code."""
        run = self.given + index
        if index + 1 == self.size or (run[0].flags ^ run[1].flags) & _CODE_32:
            return False
        return run[0].tid == run[1].tid and run[0].pid == run[1].pid

    @cython.cfunc
    @cython.exceptval(check=False)
    def end_run(self, like: cython.pointer[Header], flags: uint64_t) -> cython.pointer[Header]:
        """Makes a run of the entries since the last one."""
        run = cython.cast(cython.pointer[Header], bytearray_start(self.header_bytes))
        run += self.run_count
        run[0] = like[0]
        run[0].flags, run[0].first, run[0].count = flags, self.used, self.count - self.used
        self.run_count, self.used = self.run_count + 1, self.count
        return run

    @cython.cfunc
    def finish(self) -> RunBatch:
        return RunBatch(
            memoryview(self.header_bytes)[: self.run_count * cython.sizeof(Header)],
            memoryview(self.entry_bytes)[: self.count * cython.sizeof(Entry)],
        )


@cython.final
@cython.cclass
class _Held:
    """A thread's latest run and its last entry, whose range ends in the next run."""

    run: Header
    entry: Entry


@cython.final
@cython.cclass
class Joiner:
    """Rewrites a trace so that all the code that ran lies between two entries of one run.

    A run repeats the last entry of the one before it, and gains one that ends the range before a
    gap. With `marks_starts`, it also gains one that begins the range after a gap: an entry with
    source 0 and every type bit set.
    """

    _marks_starts: cython.bint
    _held: dict[int, _Held]

    def __init__(self, marks_starts: bool) -> None:
        self._marks_starts, self._held = marks_starts, {}

    def join(self, batch: RunBatch) -> list[RunBatch]:
        out: _Rewrite = _Rewrite(batch)
        index: uint64_t = 0
        while index < out.size:
            first = out.given + index
            held: _Held | None = self._held.pop(first[0].tid, None) if self._held else None
            starts: cython.bint = first[0].flags & _STARTS != 0
            if held is not None:
                out.add(held.entry.source, held.entry.target, held.entry.flags)
                if starts:
                    out.end_run(cython.address(held.run), _CONTIGUOUS)
            if self._marks_starts and starts:
                out.add(0, first[0].addr, _TYPE_BITS)
            elif self._marks_starts and held is None:
                # The trace's start was cut off, so the first branch is all that is known.
                if not first[0].count:
                    index += 1
                    continue
                out.add(0, out.given_entries[first[0].first].source, _TYPE_BITS)
            index = out.copy_piece(index) + 1
            if out.count > out.used:
                self._end_piece(out, out.given + (index - 1))
        return [out.finish()]

    def flush(self) -> list[RunBatch]:
        """The entries that no later run has come for."""
        batches = []
        held: _Held
        for held in self._held.values():
            held.run.flags, held.run.first, held.run.count = _CONTIGUOUS, 0, 1
            header = cython.cast(cython.p_char, cython.address(held.run))[: cython.sizeof(Header)]
            entry = cython.cast(cython.p_char, cython.address(held.entry))[: cython.sizeof(Entry)]
            batches.append(RunBatch(header, entry))
        self._held = {}
        return batches

    @cython.cfunc
    def _end_piece(self, out: _Rewrite, last: cython.pointer[Header]) -> cython.void:
        if last[0].flags & _STOPS:
            out.add(last[0].ip - 1, 0, 0)
        else:
            held: _Held = _Held()
            held.run, held.entry = last[0], out.entries[out.count - 1]
            self._held[last[0].tid] = held
        out.end_run(last, _CONTIGUOUS | _LOOKS_AHEAD)


def bridge_gaps(events: Iterable[Event]) -> Iterator[Event]:
    """The same instructions, with most gaps turned into interrupts, which run none of their own."""
    return (_bridged(event) if isinstance(event, RunBatch) else event for event in events)


@cython.cfunc
def _bridged(batch: RunBatch) -> RunBatch:
    if len(batch) < 2:
        return batch
    out: _Rewrite = _Rewrite(batch)
    index: uint64_t = 0
    while index < out.size:
        first = out.given + index
        index = out.copy_piece(index)
        last = out.given + index
        while out.goes_on(index) and last[0].flags & _STOPS and last[1].flags & _STARTS:
            out.add(last[0].ip, last[1].addr, _INTERRUPT)
            index = out.copy_piece(index + 1)
            last = out.given + index
        run = out.end_run(last, first[0].flags & ~_STOPS | last[0].flags & _STOPS)
        run[0].addr = first[0].addr
        index += 1
    return out.finish()

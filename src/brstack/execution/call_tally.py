# cython: boundscheck=False
"""Counts each function's calls by their length, to give the median and the longest."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import cython
from cython.cimports.brstack.execution.frames import ClosedCall, Frequency, Longest
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start, leading_zeros
from cython.cimports.brstack.util.hashing import scrambled
from cython.cimports.libc.stdint import uint64_t

# Times are counted to so many bits, or within 1%; but in steps of 64 ns to a microsecond.
_TIME_BITS = cython.declare(uint64_t, 7)
_LEAST_DROPPED = cython.declare(uint64_t, 6)
_MOST_DROPPED = cython.declare(uint64_t, 10)


class Record(NamedTuple):
    """A function's longest call by one measure: its length, thread and range of instructions."""

    length: int
    tid: int
    start: int
    end: int


@cython.final
@cython.cclass
class CallTally:
    """A *series* is twice a label's number for its instructions, and one more for its times."""

    _longest: bytearray
    # A hash table. Only a free cell has no calls.
    _frequencies: bytearray
    _cells: cython.pointer[Frequency]
    _mask: uint64_t
    _used: uint64_t

    def __init__(self) -> None:
        self._longest, self._frequencies = bytearray(), bytearray()
        self._allocate(1 << 10)

    def add(self, tid: uint64_t, rows: bytes, labels: int) -> None:
        """Takes call_rows.py's rows, whose labels are below `labels`.

        A call that began before the trace did, or in a parent process, is left out.
        """
        self._longest += bytes(2 * labels * cython.sizeof(Longest) - len(self._longest))
        longest = cython.cast(cython.pointer[Longest], bytearray_start(self._longest))
        row = cython.cast(cython.pointer[ClosedCall], bytes_start(rows))
        for _ in range(len(rows) // cython.sizeof(ClosedCall)):
            series: uint64_t = 2 * row[0].label
            if row[0].began_earlier:
                row += 1
                continue
            instructions: uint64_t = row[0].end_instruction - row[0].start_instruction
            time: uint64_t = row[0].end_time - row[0].start_time
            _compete(longest + series, instructions, tid, row)
            _compete(longest + series + 1, time, tid, row)
            if self._used > self._mask // 2:
                self._allocate(2 * self._mask + 2)
            self._count(series, instructions, 1)
            self._count(series + 1, _rounded(time), 1)
            row += 1

    def calls(self, label: uint64_t) -> int:
        is_known = 2 * label < len(self._longest) // cython.sizeof(Longest)
        return self._at(2 * label)[0].calls if is_known else 0

    def longest(self, label: uint64_t, by_time: cython.bint) -> Record:
        found = self._at(2 * label + by_time)
        return Record(found[0].length, found[0].tid, found[0].start, found[0].end)

    def medians(self, labels: Collection[int]) -> dict[tuple[int, bool], int]:
        """By label and by whether it is of times. Of two in the middle, it is the lower."""
        is_wanted = bytearray(len(self._longest) // (2 * cython.sizeof(Longest)))
        for label in labels:
            is_wanted[label] = True
        lengths = defaultdict(list)
        index: uint64_t
        for index in range(self._mask + 1):
            cell = self._cells + index
            if cell[0].calls and is_wanted[cell[0].series // 2]:
                lengths[cell[0].series].append((cell[0].length, cell[0].calls))
        medians = {}
        for series, counts in lengths.items():
            left = (self._at(series)[0].calls + 1) // 2
            for length, calls in sorted(counts):
                if (left := left - calls) <= 0:
                    medians[series // 2, bool(series & 1)] = min(length, self._at(series)[0].length)
                    break
        return medians

    @cython.cfunc
    def _at(self, series: uint64_t) -> cython.pointer[Longest]:
        return cython.cast(cython.pointer[Longest], bytearray_start(self._longest)) + series

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _count(self, series: uint64_t, length: uint64_t, calls: uint64_t) -> cython.void:
        index: uint64_t = scrambled(length ^ series << 20) >> 36
        cell = self._cells + (index & self._mask)
        while cell[0].length ^ length | cell[0].series ^ series and cell[0].calls:
            index += 1
            cell = self._cells + (index & self._mask)
        self._used += not cell[0].calls
        cell[0].series, cell[0].length = series, length
        cell[0].calls += calls

    @cython.cfunc
    def _allocate(self, size: uint64_t) -> cython.void:
        old = self._frequencies
        self._frequencies = bytearray(size * cython.sizeof(Frequency))
        self._cells = cython.cast(cython.pointer[Frequency], bytearray_start(self._frequencies))
        self._mask, self._used = size - 1, 0
        cell = cython.cast(cython.pointer[Frequency], bytearray_start(old))
        index: uint64_t
        for index in range(len(old) // cython.sizeof(Frequency)):
            if cell[index].calls:
                self._count(cell[index].series, cell[index].length, cell[index].calls)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _rounded(time: uint64_t) -> uint64_t:
    """The middle of the times that share its first bits."""
    dropped: uint64_t = 64 - _TIME_BITS - leading_zeros(time | 1 << _TIME_BITS - 1)
    dropped = min(max(dropped, _LEAST_DROPPED), _MOST_DROPPED)
    return (time >> dropped << 1 | 1) << dropped >> 1


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _compete(
    longest: cython.pointer[Longest],
    length: uint64_t,
    tid: uint64_t,
    row: cython.pointer[ClosedCall],
) -> cython.void:
    if length > longest[0].length or not longest[0].calls:
        longest[0].length, longest[0].tid = length, tid
        longest[0].start, longest[0].end = row[0].start_instruction, row[0].end_instruction
    longest[0].calls += 1

# cython: boundscheck=False
"""Cuts a trace's batches into pieces that have one thread and no gap."""

from collections.abc import Iterator
from typing import NamedTuple

import cython
from cython.cimports.brstack.model.layout import Bytes, Entry, Header
from cython.cimports.brstack.util.bits import bytearray_start
from cython.cimports.libc.stdint import uint64_t

from brstack.model import runs
from brstack.model.runs import ENTRY, HEADER, RunBatch

_STARTS = cython.declare(uint64_t, runs.STARTS)
_STOPS = cython.declare(uint64_t, runs.STOPS)
_CODE_32 = cython.declare(uint64_t, runs.CODE_32)


class Piece(NamedTuple):
    """A stretch of one thread's trace, with no gap in it.

    A thread ran from `start`, through the entries, up to `end`.

    `headers` are those of its runs, whose `first` counts from the piece's own first entry.
    """

    pid: int
    tid: int
    flags: int
    start: int
    end: int
    entries: memoryview
    headers: bytearray

    @property
    def entry_count(self) -> int:
        return len(self.entries) // ENTRY.size

    def part(
        self,
        first: uint64_t,
        last: uint64_t,
        start: int | None,
        end: int | None,
        began: uint64_t = 0,
        ended: uint64_t = 0,
    ) -> RunBatch:
        """The runs of the entries from `first` up to `last`. An address marks a gap there.

        With times, it is stamped at its ends, so that it does not seem to last through the gaps.
        """
        headers = self.headers[: HEADER.size] + self.headers
        run = cython.cast(cython.pointer[Header], bytearray_start(headers))
        run[0].time, run[0].first, run[0].count, run[0].period = began, first, 0, 0
        run[0].flags &= ~(_STARTS | _STOPS)
        kept: uint64_t = began != 0
        index: uint64_t
        for index in range(1, len(headers) // cython.sizeof(Header)):
            low: uint64_t = max(run[index].first, first)
            high: uint64_t = min(run[index].first + run[index].count, last)
            is_stamp: cython.bint = not run[index].count
            if low < high or (low == high and (is_stamp or (first == last and not kept))):
                run[kept] = run[index]
                run[kept].first, run[kept].count, run[kept].period = low, high - low, high - low
                run[kept].flags &= ~(_STARTS | _STOPS)
                kept += 1
        run[kept - 1].time = ended or run[kept - 1].time
        if start is not None:
            run[0].flags |= _STARTS
            run[0].addr = start
        if end is not None:
            run[kept - 1].flags |= _STOPS
            run[kept - 1].ip = end
        return RunBatch(headers[: kept * cython.sizeof(Header)], self.entries)


class Cutter:
    """Cuts a trace's batches into pieces, and remembers where each thread has got to.

    Takes batches as readers give them, or as engines do: with addresses only at the gaps.
    """

    def __init__(self) -> None:
        self._positions: dict[int, int] = {}

    def cut(self, batch: RunBatch) -> Iterator[Piece]:
        first = 0
        while first < len(batch):
            piece = _piece(batch, first, self._positions)
            first += len(piece.headers) // HEADER.size
            if piece.start or piece.entries or piece.flags & runs.STARTS:
                yield piece


@cython.cfunc
def _piece(batch: RunBatch, first: cython.Py_ssize_t, positions: dict[int, int]) -> Piece:
    header_bytes: Bytes = batch.headers
    entry_bytes: Bytes = batch.entries
    run = cython.cast(cython.pointer[Header], cython.address(header_bytes[0])) + first
    entry = cython.cast(cython.pointer[Entry], cython.address(entry_bytes[0]))
    most: cython.Py_ssize_t = len(batch) - first
    count: cython.Py_ssize_t = 1
    while count < most and _follows(run + (count - 1), run + count):
        count += 1
    last = run + (count - 1)
    low: uint64_t = run[0].first
    high: uint64_t = last[0].first + last[0].count
    flags: uint64_t = run[0].flags | last[0].flags & _STOPS
    start = positions.pop(run[0].tid, 0)
    if flags & _STARTS:
        start = run[0].addr
    elif not start and low < high:
        start, flags = entry[low].source, flags | _STARTS
    end = entry[high - 1].target if low < high else start
    if flags & _STOPS:
        end = last[0].ip
    else:
        positions[run[0].tid] = end
    headers = bytearray(batch.headers[first * HEADER.size : (first + count) * HEADER.size])
    own = cython.cast(cython.pointer[Header], bytearray_start(headers))
    index: cython.Py_ssize_t
    for index in range(count):
        own[index].first -= low
    entries = memoryview(batch.entries)[low * cython.sizeof(Entry) : high * cython.sizeof(Entry)]
    return Piece(run[0].pid, run[0].tid, flags, start, end, entries, headers)


@cython.cfunc
@cython.exceptval(check=False)
def _follows(one: cython.pointer[Header], other: cython.pointer[Header]) -> cython.bint:
    return (
        one[0].tid == other[0].tid
        and one[0].first + one[0].count == other[0].first
        and not (one[0].flags & _STOPS or other[0].flags & _STARTS)
        and not (one[0].flags ^ other[0].flags) & _CODE_32
    )


def relabel_as_samples(headers: bytearray) -> None:
    """Clears the marks of a trace from samples of one, and sets each one's mode by its address."""
    run = cython.cast(cython.pointer[Header], bytearray_start(headers))
    kernel: uint64_t = runs.CONTIGUOUS | runs.MODE_KERNEL
    user: uint64_t = runs.CONTIGUOUS | runs.MODE_USER
    index: uint64_t
    for index in range(len(headers) // cython.sizeof(Header)):
        run[index].flags = kernel if run[index].ip >> 63 else user
        run[index].addr = 0

# cython: boundscheck=False
"""Estimates, from a recording's own samples, how far its profile is from the program's true one.

The error is the share of the branches that are given to the wrong edge: 1 less the overlap with a
complete profile. Samples come in *windows* that are independent of each other. A window is a round
of bursts, or else one sample. Of each two neighbouring windows, a random one goes to each of two
halves, and the halves differ from each other about twice as much as the whole does from the truth.
That misses the edges which no window saw, so their share is added as Good and Turing estimate it,
from the edges which few windows saw.
"""

import math
import operator

import cython
from cython.cimports.brstack.model.layout import Bytes, Entry, Header
from cython.cimports.brstack.util.hashing import scrambled
from cython.cimports.brstack.util.memo import Cell, Memo, claim, clear, release
from cython.cimports.libc.stdint import int32_t, uint64_t
from cython.cimports.libc.string import memset

from brstack.model.description import Accuracy
from brstack.model.runs import RunBatch

# An edge's cell holds its count, its windows, and for four ways of halving the halves' difference.
_COUNT = cython.declare(cython.int, 0)
_WINDOWS = cython.declare(cython.int, 1)  # the last to see the edge, above a count that stops at 3
# Edges are told apart by a hash of so many bits, which bounds the memory.
_KEY_BITS = cython.declare(cython.int, 19)


@cython.final
@cython.cclass
class AccuracyMeter:
    """`coverage` is the share of all branches that the samples are known to hold."""

    _edges: Memo
    _all_edges: Cell
    _window: uint64_t
    # Its differences are 1 or -1: the half that this window goes to.
    _signs: Cell
    _coverage: cython.double
    _has_bursts: cython.bint
    # Processor time, by why it was not sampled; that which was is under "".
    _times: dict[str, float]
    _earlier_files_times: tuple[float, float]

    def __init__(self, coverage: float = 0) -> None:
        self._coverage, self._times = min(coverage, 1), {"": 0}
        self.reset()

    def __dealloc__(self) -> None:
        release(cython.address(self._edges))

    def reset(self) -> None:
        """Forgets all samples, for a new file."""
        clear(cython.address(self._edges))
        memset(cython.address(self._all_edges), 0, cython.sizeof(Cell))
        self._earlier_files_times = self.times

    def start_round(self) -> None:
        """The samples from now to the next round are one window."""
        self._has_bursts = True
        self._next_window()

    def add_time(self, nanoseconds: float, missed_because: str = "") -> None:
        """Takes processor time that bursts have stood for, or some that they have missed."""
        self._times[missed_because] = self._times.get(missed_because, 0) + nanoseconds

    @property
    def times(self) -> tuple[float, float]:
        """The processor time that was missed, and all of it, over all files."""
        total = sum(self._times.values())
        return total - self._times[""], total

    @property
    def main_cause(self) -> str:
        """Why most of that was missed, if any was."""
        return max(filter(None, self._times), key=self._times.__getitem__, default="")

    def add(self, samples: RunBatch) -> None:
        if self._coverage == 1 or not samples.entries:
            return
        headers: Bytes = samples.headers
        entries: Bytes = samples.entries
        header = cython.cast(cython.pointer[Header], cython.address(headers[0]))
        entry = cython.cast(cython.pointer[Entry], cython.address(entries[0]))
        index: cython.Py_ssize_t
        for index in range(len(samples)):
            if not self._has_bursts:
                self._next_window()
            self._add_entries(entry + header[index].first, header[index].count)

    def accuracy(self) -> Accuracy:
        missed, total = map(operator.sub, self.times, self._earlier_files_times)
        return Accuracy(self._error(), min(missed / total, 1.0) if total > 0 else None)

    @cython.cfunc
    @cython.exceptval(check=False)
    def _next_window(self) -> cython.void:
        self._window += 1
        coins: uint64_t = _scramble(_scramble(self._window + 1 >> 1)) >> 32
        way: cython.int
        for way in range(4):
            is_first = (coins >> way ^ self._window) & 1
            _differences(cython.address(self._signs))[way] = 1 if is_first else -1

    @cython.cfunc
    def _add_entries(self, entry: cython.pointer[Entry], count: uint64_t) -> cython.int:
        signs = self._signs
        index: uint64_t
        for index in range(count):
            cell = claim(cython.address(self._edges), _key(entry + index), 0, 0, 1)
            _tally(cell, 1, cython.address(signs))
            if cell[0].values[_WINDOWS] >> 2 != self._window + 1:
                seen: uint64_t = cell[0].values[_WINDOWS] & 3
                cell[0].values[_WINDOWS] = self._window + 1 << 2 | seen + (seen < 3)
        _tally(cython.address(self._all_edges), count, cython.address(signs))
        return 0

    @cython.cfunc
    def _error(self) -> float | None:
        if self._coverage == 1:
            return 0.0
        total: cython.double = self._all_edges.values[_COUNT]
        if not total:
            return None
        sizes = _differences(cython.address(self._all_edges))
        apart: cython.double = 0
        unseen: cython.double = 0
        index: uint64_t
        way: cython.int
        for index in range(self._edges.mask + 1):
            cell = self._edges.cells + index
            if not cell[0].owner:
                continue
            count: cython.double = cell[0].values[_COUNT]
            # Halves of unequal size would differ by this much, even with equal shares.
            for way in range(4):
                apart += abs(_differences(cell)[way] - count / total * sizes[way])
            seen: uint64_t = cell[0].values[_WINDOWS] & 3
            unseen += count if seen == 1 else -count / 2 if seen == 2 else 0
        # If no edge was seen twice, there is nothing to compare.
        error = 1 if unseen == total else (apart / 4 + max(unseen, 0)) / 2 / total
        return min(error * math.sqrt(1 - self._coverage), 1.0)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _tally(cell: cython.pointer[Cell], count: int32_t, signs: cython.pointer[Cell]) -> cython.void:
    cell[0].values[_COUNT] += count
    way: cython.int
    for way in range(4):
        _differences(cell)[way] += count * _differences(signs)[way]


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _differences(cell: cython.pointer[Cell]) -> cython.pointer[int32_t]:
    return cython.cast(cython.pointer[int32_t], cython.address(cell[0].values[2]))


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _key(entry: cython.pointer[Entry]) -> uint64_t:
    """The same wherever a binary is loaded: its offsets within pages, and a near branch's reach."""
    reach: uint64_t = entry[0].target - entry[0].source + (1 << 30)
    reach = reach if reach >> 31 == 0 else 0
    return _scramble(reach << 24 | (entry[0].source & 0xFFF) << 12 | entry[0].target & 0xFFF) >> (
        64 - _KEY_BITS
    )


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _scramble(word: uint64_t) -> uint64_t:
    word = scrambled(word)
    return scrambled(word ^ word >> 32)

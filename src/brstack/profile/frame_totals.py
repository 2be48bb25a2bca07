# cython: boundscheck=False
"""Sums call stacks by frame. Unlike a tree of them, that is exact however many of them differ."""

import cython
from cython.cimports.brstack.execution.frames import Change
from cython.cimports.brstack.profile.node import FrameTotal
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start
from cython.cimports.libc.stdint import uint32_t, uint64_t

from brstack.execution.call_stack import NEW_TREE
from brstack.profile.call_tree import CUT_LABEL, ThreadPiece
from brstack.util.rows import Rows

_NEW_TREE = cython.declare(uint64_t, NEW_TREE)
_CUT_LABEL = cython.declare(uint32_t, CUT_LABEL)


@cython.final
@cython.cclass
class FrameTotals:
    """Takes what a `CallTree` does. A label that recurs in a stack counts once.

    It keeps a clock, which runs on by each weight. A label gains the time for which it is open.
    """

    _store: bytearray
    _totals: cython.pointer[FrameTotal]
    _count: uint64_t
    _clock: uint64_t
    # Each thread's labels, below which is one for its cut; and the thread whose labels are open.
    _threads: dict[int, bytearray]
    _current: bytearray

    def __init__(self) -> None:
        self._store, self._threads, self._current = bytearray(), {}, bytearray()

    def rows(self, count: cython.Py_ssize_t) -> Rows:
        """Each of `count` labels' `own` weight, `samples` and `inclusive` weight."""
        self._switch_to(bytearray())
        self._total(count)
        columns = "own", "samples", "inclusive", "open"
        return Rows(columns, self._store[:])[columns[:3]].head(count)

    def add(self, stack: bytes, weight: uint64_t) -> None:
        labels = cython.cast(cython.pointer[uint32_t], bytes_start(stack))
        index: cython.Py_ssize_t
        for index in range(len(stack) // 4):
            self._open(labels[index])
        self._clock += weight
        for index in range(len(stack) // 4):
            self._close(labels[index])
        if stack:
            innermost = self._total(labels[len(stack) // 4 - 1])
            innermost[0].own += weight
            innermost[0].samples += 1

    def follow(self, piece: ThreadPiece) -> None:
        changes: bytes = piece.changes
        change = cython.cast(cython.pointer[Change], bytes_start(changes))
        count: uint64_t = len(changes) // cython.sizeof(Change)
        known: bytearray = piece.labels
        label = cython.cast(cython.pointer[uint32_t], bytearray_start(known))
        stack: bytearray = self._threads.setdefault(piece.tid, bytearray())
        self._switch_to(stack)
        depth: uint64_t = len(stack) // 4
        stack += bytes(4 * (count + 1))
        labels = cython.cast(cython.pointer[uint32_t], bytearray_start(stack))
        is_start: cython.bint = piece.is_start
        weight: uint64_t = piece.weight
        start: uint64_t = piece.start
        index: uint64_t
        for index in range(count + 1):
            end: uint64_t = change[index].instruction if index < count else piece.end
            if depth:
                self._totals[labels[depth - 1]].own += (end - start) * weight
                self._clock += (end - start) * weight
            start = end
            if index == count:
                break
            is_new: cython.bint = change[index].opened == _NEW_TREE
            while depth > change[index].kept + (not is_new):
                depth -= 1
                self._close(labels[depth])
            if is_new:
                labels[0] = piece.root if is_start else _CUT_LABEL
                self._open(labels[0])
                depth, is_start = 1, False
            if change[index].opened:
                if change[index].label >= cython.cast(uint64_t, len(known) // 4):
                    raise IndexError(change[index].label)
                labels[depth] = label[change[index].label]
                self._open(labels[depth])
                depth += 1
        del stack[4 * depth :]

    @cython.cfunc
    def _switch_to(self, stack: bytearray) -> cython.int:
        if stack is not self._current:
            for label in memoryview(self._current).cast("I").tolist():
                self._close(label)
            for label in memoryview(stack).cast("I").tolist():
                self._open(label)
            self._current = stack
        return 0

    @cython.cfunc
    @cython.inline
    def _open(self, label: uint32_t) -> cython.int:
        total = self._total(label)
        total[0].inclusive -= 0 if total[0].open else self._clock
        total[0].open += 1
        return 0

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _close(self, label: uint32_t) -> cython.void:
        total = self._totals + label
        total[0].open -= 1
        total[0].inclusive += 0 if total[0].open else self._clock

    @cython.cfunc
    @cython.inline
    def _total(self, label: uint64_t) -> cython.pointer[FrameTotal]:
        if label >= self._count:
            self._count = 2 * label + 1
            self._store += bytes(self._count * cython.sizeof(FrameTotal) - len(self._store))
            self._totals = cython.cast(cython.pointer[FrameTotal], bytearray_start(self._store))
        return self._totals + label

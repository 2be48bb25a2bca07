# cython: boundscheck=False
"""Counts a complete trace, for an engine that has no counters of its own."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, MutableMapping

import cython
from cython.cimports.brstack.util.bits import bytearray_words, bytes_start
from cython.cimports.libc.stdint import uint32_t, uint64_t

from brstack.execution.span import Span
from brstack.execution.span_table import SpanTable
from brstack.model.branch import Branch
from brstack.model.counts import Counts
from brstack.model.events import KERNEL_PID, Event, Exit, Fork, Mapping
from brstack.model.runs import RunBatch
from brstack.profile.executed import measure
from brstack.stream.pieces import Cutter, Piece
from brstack.symbols.blocks import ProcessImages


@cython.final
@cython.cclass
class TraceCounter:
    """Takes a trace's events, and gives `Counts` before any event that would move their code.

    `error` is why some instructions could not be decoded, if any could not.
    """

    error = cython.declare(str, visibility="readonly")
    _images: ProcessImages
    _write: Callable[[Counts], object]
    _cutter: Cutter
    _table: SpanTable
    # How often each span has run since it was last given, and by process the spans that have.
    _times: bytearray
    _waiting: MutableMapping[int, dict[int, Span]]
    # A mapping may be announced just after the first branch into it. So each process's threads'
    # latest branches are held until they run on, and `_owed` corrects the spans' counts for that.
    _held: MutableMapping[int, dict[int, Branch]]
    _owed: MutableMapping[int, Counter[Branch]]

    def __init__(self, images: ProcessImages, write: Callable[[Counts], object]) -> None:
        self._images, self._write = images, write
        self._cutter, self._table = Cutter(), SpanTable(images)
        self._times, self._waiting, self.error = bytearray(), defaultdict(dict), ""
        self._held, self._owed = defaultdict(dict), defaultdict(Counter)

    def add(self, event: Event) -> None:
        if isinstance(event, RunBatch):
            for piece in self._cutter.cut(event):
                self._count(piece)
            return
        if isinstance(event, Mapping):
            for pid in list(self._waiting) if event.pid == KERNEL_PID else [event.pid]:
                self._give(pid)
        elif isinstance(event, Fork | Exit) and event.pid == event.tid:
            self._release(event.pid)
        self._images.apply(event)

    def finish(self) -> None:
        for pid in {*self._waiting, *self._held}:
            self._release(pid)

    def _release(self, pid: int) -> None:
        self._owed[pid].update(self._held.pop(pid, {}).values())
        self._give(pid)

    @cython.cfunc
    def _count(self, piece: Piece) -> cython.int:
        numbers: bytes = self._table.numbers(piece)
        spans, waiting = self._table.spans, self._waiting[piece.pid]
        self._table.flawed.clear()
        self._times += bytes(8 * len(spans) - len(self._times))
        times: cython.pointer[uint64_t] = bytearray_words(self._times)
        number = cython.cast(cython.pointer[uint32_t], bytes_start(numbers))
        count: cython.Py_ssize_t = len(numbers) // 4
        index: cython.Py_ssize_t
        for index in range(count):
            if not times[number[index]]:
                waiting[number[index]] = spans[number[index]]
            times[number[index]] += 1
        if count:
            held, owed = self._held[piece.pid], self._owed[piece.pid]
            if earlier := held.pop(piece.tid, None):
                owed[earlier] += 1
            if latest := spans[number[count - 1]].branch:
                held[piece.tid] = latest
                owed[latest] -= 1
        return 0

    @cython.cfunc
    def _give(self, pid: int) -> cython.int:
        times: cython.pointer[uint64_t] = bytearray_words(self._times)
        taken, edges, ranges = self._owed.pop(pid, Counter()), array("Q"), array("Q")
        number: uint32_t
        for number, span in self._waiting.pop(pid, {}).items():
            count, end = times[number], span.end - 1
            times[number] = 0
            self.error = self.error or span.error
            if span.branch:
                taken[span.branch] += count
                end = end if span.error else span.branch.source
            if end >= span.start:
                _, branches = measure(span.table.decoder, span.code, len(span.code)) or (0, 0)
                ranges.extend((span.start, end, count, len(span.sizes), branches))
        for branch, count in taken.items():
            edges.extend((*branch, count))
        if edges or ranges:
            self._write(Counts(pid, edges.tobytes(), ranges.tobytes()))
        return 0

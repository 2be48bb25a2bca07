# cython: boundscheck=False, infer_types=True
"""Puts records in time order, as perf does. Only a small *ticket* for each record is moved.

A ticket is two native 64-bit words: a time, and a number by which its owner finds the record.
"""

import cython
from cython.cimports.brstack.util.bits import bytearray_words
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memcpy

TICKET_SIZE = 16
END_OF_TIME = 2**64 - 1


@cython.final
@cython.cclass
class TimeOrder:
    """A queue that sorts the records of several processors by time.

    Tickets wait until they are released, and then join `ready`. Ties keep their order.
    """

    ready = cython.declare(bytearray, visibility="readonly")
    # How many tickets came after a younger one had been released.
    late = cython.declare(cython.Py_ssize_t, visibility="readonly")
    latest_added = cython.declare(uint64_t, visibility="readonly")
    _waiting: bytearray
    _released: uint64_t
    _round_limit: uint64_t

    def __init__(self) -> None:
        self.ready = bytearray()
        self._waiting = bytearray()

    def __len__(self) -> int:
        return len(self._waiting) // TICKET_SIZE

    def add(self, tickets: bytearray) -> None:
        """Takes tickets, and scrambles the argument. Those with time 0 are ready at once."""
        words = bytearray_words(tickets)
        kept: cython.Py_ssize_t = 0
        at: cython.Py_ssize_t
        for at in range(0, len(tickets) // 8, 2):
            if words[at] == 0:
                self.ready += tickets[at * 8 : at * 8 + 16]
                continue
            self.late += words[at] < self._released
            self.latest_added = words[at]
            words[kept], words[kept + 1] = words[at], words[at + 1]
            kept += 2
        self._waiting += memoryview(tickets)[: kept * 8]

    def end_round(self) -> None:
        """Every buffer was emptied once more, so nothing older than the last round can come."""
        if self._waiting:
            self._sort()
            youngest = bytearray_words(self._waiting)[len(self._waiting) // 8 - 2]
            self._release(self._round_limit)
            self._round_limit = youngest

    def release(self, until: int = END_OF_TIME) -> None:
        self._sort()
        self._release(until)

    def release_half(self) -> None:
        if self._waiting:
            self._sort()
            self._release(bytearray_words(self._waiting)[len(self) // 2 * 2])

    @cython.cfunc
    def _release(self, until: uint64_t) -> cython.void:
        words = bytearray_words(self._waiting)
        size: cython.Py_ssize_t = len(self._waiting) // 8
        end: cython.Py_ssize_t = 0
        while end < size and words[end] <= until:
            end += 2
        if end:
            self._released = max(self._released, words[end - 2])
            self.ready += memoryview(self._waiting)[: end * 8]
            del self._waiting[: end * 8]

    @cython.cfunc
    def _sort(self) -> cython.void:
        """Merges the stretches that are already in order: typically one for each processor."""
        size: cython.Py_ssize_t = len(self._waiting) // 8
        spare = bytearray()
        while _stretch_end(bytearray_words(self._waiting), 0, size) < size:
            spare = spare or bytearray(size * 8)
            _merge_neighbours(bytearray_words(self._waiting), bytearray_words(spare), size)
            self._waiting, spare = spare, self._waiting


@cython.cfunc
@cython.exceptval(check=False)
def _stretch_end(
    words: cython.pointer[uint64_t], at: cython.Py_ssize_t, size: cython.Py_ssize_t
) -> cython.Py_ssize_t:
    at += 2
    while at < size and words[at - 2] <= words[at]:
        at += 2
    return min(at, size)


@cython.cfunc
@cython.exceptval(check=False)
def _merge_neighbours(
    words: cython.pointer[uint64_t], merged: cython.pointer[uint64_t], size: cython.Py_ssize_t
) -> cython.void:
    out: cython.Py_ssize_t = 0
    while out < size:
        left: cython.Py_ssize_t = out
        middle = _stretch_end(words, left, size)
        right: cython.Py_ssize_t = middle
        end = _stretch_end(words, right, size)
        while out < end:
            if right == end or (left < middle and words[left] <= words[right]):
                memcpy(merged + out, words + left, 16)
                left += 2
            else:
                memcpy(merged + out, words + right, 16)
                right += 2
            out += 2

# cython: boundscheck=False
"""Turns a thread's log into runs. The program can write to its log, so nothing is trusted."""

import cython
from cython.cimports.brstack.model.layout import Entry, Header
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memcpy

from brstack.engines.software.cache import layout
from brstack.model.branch import TYPE_SHIFT, BranchType
from brstack.model.runs import RunBatch

_OUTBOX_SIZE = cython.declare(uint64_t, layout.OUTBOX_SIZE)
_MOST_ENTRIES = cython.declare(uint64_t, layout.LOG_ENTRIES + layout.LOG_SLACK)
_TYPE_SHIFT = cython.declare(cython.int, TYPE_SHIFT)
_DIRECT_TYPES = cython.declare(
    uint32_t, 1 << BranchType.COND | 1 << BranchType.UNCOND | 1 << BranchType.CALL
)

# A chunk of the outbox is at least a header of 32 bytes, and an entry is 16.
_MOST_BYTES = layout.OUTBOX_SIZE + layout.LARGEST_CHUNK
_headers = cython.declare(bytearray, bytearray(_MOST_BYTES // 32 * cython.sizeof(Header)))
_entries = cython.declare(bytearray, bytearray(_MOST_BYTES // 16 * cython.sizeof(Entry)))


@cython.final
@cython.cclass
class LogReader:
    """Each batch is good until the next is read, by any reader.

    A run's period counts its branches, and those that the thread left out just before them.
    """

    _model: Header
    _runs: uint64_t
    _count: uint64_t
    # How many branches have been read or left out.
    position = cython.declare(uint64_t, visibility="readonly")
    # So many branches at the start of each period are left out, even if the thread kept them.
    skip = cython.declare(uint64_t, visibility="public")
    period = cython.declare(uint64_t, visibility="public")

    def __init__(self, header: bytes, position: int) -> None:
        memcpy(cython.address(self._model), cython.cast(cython.p_char, header), len(header))
        self.position, self.period = position, 1

    def read_outbox(
        self,
        outbox: cython.size_t,
        tail: uint64_t,
        head: uint64_t,
        sites: bytearray,
        clock: tuple[int, int, float],
    ) -> RunBatch:
        """`clock` is a TSC value, the time then, and nanoseconds per tick."""
        ticks: uint64_t = clock[0]
        time: uint64_t = clock[1]
        scale: cython.double = clock[2]
        self._runs = self._count = 0
        while 0 < head - tail <= _OUTBOX_SIZE:
            chunk = cython.cast(cython.p_ulong, outbox + tail % _OUTBOX_SIZE)
            first: uint64_t = chunk[0]
            count: uint64_t = min(chunk[2], _MOST_ENTRIES)
            age: cython.double = (ticks - min(chunk[1], ticks)) * scale
            self.not_before(time - cython.cast(uint64_t, min(age, time)))
            self._add(chunk + 4, first, count, sites)
            tail += 32 + 16 * count
        return self._batch()

    def read_log(
        self, log: cython.size_t, first: uint64_t, count: uint64_t, sites: bytearray
    ) -> RunBatch:
        """Reads the entries that a stopped thread has not published."""
        self._runs = self._count = 0
        self._add(cython.cast(cython.p_ulong, log), first, min(count, _MOST_ENTRIES), sites)
        return self._batch()

    @cython.ccall
    @cython.exceptval(check=False)
    def not_before(self, time: uint64_t) -> uint64_t:
        """Keeps later runs' times from falling below `time`. Returns the earliest they can be."""
        self._model.time = max(self._model.time, time)
        return self._model.time

    @cython.cfunc
    def _add(
        self,
        words: cython.p_ulong,
        first: uint64_t,
        count: uint64_t,
        sites: bytearray,
    ) -> cython.void:
        unwanted: uint64_t = self.skip - min(first % self.period, self.skip)
        seen: uint64_t = min(max(self.position - min(first, self.position), unwanted), count)
        site = cython.cast(cython.pointer[Entry], cython.cast(cython.p_char, sites))
        site_count: uint64_t = len(sites) // cython.sizeof(Entry)
        entry = cython.cast(cython.pointer[Entry], cython.cast(cython.p_char, _entries))
        entry += self._count
        index: uint64_t
        for index in range(seen, count):
            entry[0] = site[min(cython.cast(uint32_t, words[2 * index]), site_count - 1)]
            direct: uint32_t = _DIRECT_TYPES >> (entry[0].flags >> _TYPE_SHIFT) & 1
            entry[0].target = entry[0].target if direct else words[2 * index + 1]
            entry += 1
        header = cython.cast(cython.pointer[Header], cython.cast(cython.p_char, _headers))
        header += self._runs
        header[0] = self._model
        header[0].first = self._count
        header[0].count = count - seen
        header[0].period = max(first + count, self.position) - self.position
        self.position += header[0].period
        self._count += count - seen
        self._runs += 1

    @cython.cfunc
    def _batch(self) -> RunBatch:
        headers = memoryview(_headers)[: self._runs * cython.sizeof(Header)]
        return RunBatch(headers, memoryview(_entries)[: self._count * cython.sizeof(Entry)])

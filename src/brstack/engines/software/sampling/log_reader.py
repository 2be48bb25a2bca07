# cython: boundscheck=False
"""Finds the runs in a thread's log. The program can write to its log, so nothing is trusted."""

import cython
from cython.cimports.brstack.model.layout import Header
from cython.cimports.brstack.util.arrays import append
from cython.cimports.brstack.util.bits import bytearray_start, new_bytes, prefetch
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memcpy

from brstack.engines.software.cache import layout
from brstack.model.runs import MOST_CALLERS
from brstack.stream.logged import LoggedRuns

_RING_SIZE = cython.declare(uint64_t, layout.RING_SIZE)
_MOST_ENTRIES = cython.declare(uint64_t, layout.LOG_ENTRIES + layout.LOG_SLACK)
_LARGEST_CHUNK = cython.declare(uint64_t, layout.LARGEST_CHUNK)
_CHUNK_HEADER = cython.declare(uint64_t, layout.CHUNK_HEADER)
_STACK_CHUNK = cython.declare(uint64_t, layout.STACK_CHUNK)
_MOST_STACK_WORDS = cython.declare(uint64_t, MOST_CALLERS + 1)

_MOST_RUNS = layout.RING_SIZE // layout.CHUNK_HEADER + 1
_headers = cython.declare(bytearray, bytearray(_MOST_RUNS * cython.sizeof(Header)))
_chunk = cython.declare(bytearray, bytearray(layout.LARGEST_CHUNK))


@cython.final
@cython.cclass
class LogReader:
    """Turns one thread's log into runs.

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
    # The unwound stacks among the chunks that were last read, as CallChains takes them.
    stacks = cython.declare(bytearray, visibility="readonly")

    def __init__(self, header: bytes, position: int) -> None:
        memcpy(cython.address(self._model), cython.cast(cython.p_char, header), len(header))
        self.position, self.period = position, 1

    def read_ring(
        self,
        ring: cython.size_t,
        tail: uint64_t,
        size: uint64_t,
        tables: tuple[bytearray, bytes],
        clock: tuple[int, int, float],
    ) -> tuple[LoggedRuns, int]:
        """Reads the chunks that start within `size` bytes of `tail`. Returns the new tail too.

        `clock` is a reading of the threads' clock, the time then, and nanoseconds per tick.
        """
        ticks: uint64_t = clock[0]
        time: uint64_t = clock[1]
        scale: cython.double = clock[2]
        self._runs = self._count = 0
        self.stacks = bytearray()
        done: uint64_t = 0
        index: cython.int
        while done < min(size, _RING_SIZE):
            chunk = cython.cast(cython.p_ulong, ring + ((tail + done) & _RING_SIZE - 8))
            # Each header is a wait for memory, and the next chunk is likely as long as this one.
            for index in range(-2, 3):
                prefetch(chunk + (chunk[3] // 4 + 8 * index))
            length: uint64_t = min(max(chunk[3], _CHUNK_HEADER), _LARGEST_CHUNK)
            done += length
            if chunk[2] == _STACK_CHUNK:
                self._add_stack(chunk, (length - _CHUNK_HEADER) // 8)
                continue
            age: cython.double = (ticks - min(chunk[1], ticks)) * scale
            self.not_before(time - cython.cast(uint64_t, min(age, time)))
            start: cython.size_t = cython.cast(cython.size_t, chunk) + _CHUNK_HEADER
            self._add(ring, start - ring, chunk[0], min(chunk[2], _MOST_ENTRIES))
        return self._runs_at(ring, tables), tail + done

    def read_log(
        self, log: cython.size_t, first: uint64_t, count: uint64_t, tables: tuple[bytearray, bytes]
    ) -> LoggedRuns:
        """Reads the entries that a stopped thread has not published, by way of a chunk."""
        count = min(count, _MOST_ENTRIES)
        entry = cython.cast(cython.p_ulong, log)
        site = cython.cast(cython.p_uint, bytearray_start(_chunk))
        target = cython.cast(cython.p_ulong, site) + (count + 1) // 2
        index: uint64_t
        for index in range(count):
            site[index], target[0] = entry[2 * index], entry[2 * index + 1]
            target += site[index] & 1
        self._runs = self._count = 0
        self._add(cython.cast(cython.size_t, site), 0, first, count)
        return self._runs_at(cython.cast(cython.size_t, site), tables)

    @cython.ccall
    @cython.exceptval(check=False)
    def not_before(self, time: uint64_t) -> uint64_t:
        """Keeps later runs' times from falling below `time`. Returns the earliest they can be."""
        self._model.time = max(self._model.time, time)
        return self._model.time

    @cython.cfunc
    @cython.exceptval(check=False)
    def _add(
        self, address: cython.size_t, offset: uint64_t, first: uint64_t, count: uint64_t
    ) -> cython.void:
        """Takes a chunk's sites and targets. `first` branches came before them."""
        unwanted: uint64_t = self.skip - min(first % self.period, self.skip)
        seen: uint64_t = min(max(self.position - min(first, self.position), unwanted), count)
        header = cython.cast(cython.pointer[Header], bytearray_start(_headers)) + self._runs
        header[0] = self._model
        header[0].first = offset + 4 * seen
        header[0].chain_first = offset + (count + 1) // 2 * 8
        site = cython.cast(cython.p_uint, address + offset)
        index: uint64_t
        for index in range(seen):
            header[0].chain_first += 8 * (site[index] & 1)
        header[0].count = count - seen
        header[0].period = max(first + count, self.position) - self.position
        self.position += header[0].period
        self._count += count - seen
        self._runs += 1

    @cython.cfunc
    def _add_stack(self, chunk: cython.p_ulong, words: uint64_t) -> cython.void:
        words = min(max(words, 1), _MOST_STACK_WORDS)
        append(self.stacks, chunk, 8)
        append(self.stacks, cython.address(words), 8)
        append(self.stacks, chunk + _CHUNK_HEADER // 8, 8 * words)

    @cython.cfunc
    def _runs_at(self, address: int, tables: tuple[bytearray, bytes]) -> LoggedRuns:
        headers = new_bytes(bytearray_start(_headers), self._runs * cython.sizeof(Header))
        return LoggedRuns(headers, address, *tables, self._count)

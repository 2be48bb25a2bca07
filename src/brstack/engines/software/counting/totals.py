# cython: boundscheck=False
"""Adds up the counters of all the threads that run from one cache.

The program can write to its counters, so nothing in them is trusted.
"""

from typing import NamedTuple

import cython
from cython.cimports.brstack.engines.software.cache.counter_table import (
    NO_BRANCH,
    SYSTEM_CALL,
    CounterTable,
    Range,
)
from cython.cimports.brstack.stream.log_cursor import Site
from cython.cimports.brstack.util.arrays import append
from cython.cimports.brstack.util.bits import bytearray_words
from cython.cimports.libc.stdint import uint32_t, uint64_t

from brstack.engines.software.cache import layout
from brstack.engines.software.counting.touched import touched_pages
from brstack.model.counts import Counts
from brstack.util.rows import Rows, Tally

_PAGE_WORDS = cython.declare(uint64_t, layout.PAGE // 8)
_COUNTERS = cython.declare(uint64_t, layout.COUNTERS)
_RING = cython.declare(uint64_t, layout.RING)
_RING_SIZE = cython.declare(uint64_t, layout.RING_SIZE)
_EVICTION_SIZE = cython.declare(uint64_t, layout.EVICTION_SIZE)
# The key is 0 but for a pair.
_COLUMNS = "counter", "key", "count"


class CountedRange(NamedTuple):
    """What a counter stands for, by place. `flags` are 0 unless it ends in a taken branch."""

    start: int
    end: int
    after: int
    instructions: int
    branches: int
    flags: int
    is_system_call: bool


@cython.cfunc
@cython.inline
def _add_words(rows: bytearray, first: uint64_t, second: uint64_t) -> cython.void:
    append(rows, cython.address(first), 8)
    append(rows, cython.address(second), 8)


@cython.final
@cython.cclass
class Totals:
    """The sums of one cache's counters. A `base` is where we have a thread's base."""

    _table: CounterTable
    _tally: Tally
    _found: bytearray

    def __init__(self, table: CounterTable) -> None:
        self._table, self._found = table, bytearray()
        self._tally = Tally(_COLUMNS, ("count",))

    @property
    def pairs(self) -> range:
        """The offsets in a thread's area at which pairs may have their counters."""
        end = layout.COUNTERS + 8 * (self._table.count + (1 << layout.PAIR_BITS))
        return range(self._table.to_pairs, self._table.to_pairs + end)

    def range_at(self, offset: int) -> CountedRange | None:
        """None unless a range has its counter at this offset in a thread's area."""
        if not 0 < (offset - layout.COUNTERS) // 8 < self._table.count:
            return None
        number: uint64_t = (offset - layout.COUNTERS) // 8
        site: Site = self._table.site(number)
        counted: Range = self._table.range(number)
        return CountedRange(
            site.place - counted.length,
            site.place,
            site.place + counted.last_size,
            counted.instructions,
            counted.branches,
            site.flags if counted.ending < NO_BRANCH else 0,
            counted.ending == SYSTEM_CALL,
        )

    def take_area(self, base: cython.size_t) -> None:
        """Empties an area's counters into the sums."""
        size = 8 * self._table.count
        self._take(base, _COUNTERS, size)
        self._take(base, _COUNTERS + self._table.to_pairs, size + (8 << layout.PAIR_BITS))
        self._add_found()

    def take_evicted(self, base: cython.size_t, tail: uint64_t, size: uint64_t) -> None:
        """Reads `size` bytes of a thread's ring. The thread may be running."""
        index: uint64_t
        for index in range(min(size, _RING_SIZE) // _EVICTION_SIZE):
            at: uint64_t = (tail + index * _EVICTION_SIZE) & _RING_SIZE - _EVICTION_SIZE
            evicted = cython.cast(cython.p_ulong, base + _RING + at)
            self._find(evicted[0], evicted[1])
        self._add_found()

    def counts(self, pid: int) -> Counts:
        """The sums, with places for addresses."""
        sums: Rows = self._tally.rows()
        words: cython.pointer[uint64_t] = bytearray_words(sums.data)
        edges, ranges, pieces = bytearray(), bytearray(), bytearray()
        index: cython.Py_ssize_t
        for index in range(len(sums)):
            site: Site = self._table.site(words[3 * index])
            counted: Range = self._table.range(words[3 * index])
            key: uint32_t = words[3 * index + 1]
            count: uint64_t = words[3 * index + 2]
            is_piece: cython.bint = counted.ending >= NO_BRANCH
            rows: bytearray = pieces if is_piece else ranges
            end: uint64_t = site.place + (counted.last_size - 1) * is_piece
            _add_words(rows, site.place - counted.length, end)
            append(rows, cython.address(count), 8)
            _add_words(rows, counted.instructions, counted.branches)
            if not is_piece:
                _add_words(edges, end, self._table.target(key) if key else end + site.distance)
                _add_words(edges, site.flags, count)
        return Counts(pid, edges, ranges, pieces)

    @cython.cfunc
    def _take(self, base: cython.size_t, start: uint64_t, size: uint64_t) -> cython.void:
        words = cython.cast(cython.p_ulong, base + start)
        touched: bytes = touched_pages(base + start, size)
        page: cython.Py_ssize_t
        index: uint64_t
        for page in range(len(touched)):
            if touched[page] & 1:
                for index in range(page * _PAGE_WORDS, (page + 1) * _PAGE_WORDS):
                    if words[index]:
                        self._find(start + 8 * index, words[index])
                        words[index] = 0

    @cython.cfunc
    def _find(self, offset: uint64_t, word: uint64_t) -> cython.void:
        key: uint64_t = word >> 33 << 1 if offset >= self._table.to_pairs else 0
        number: uint64_t = (
            offset - (self._table.pair_distance(key) if key else 0) - _COUNTERS
        ) // 8
        count: uint64_t = word - (key << 32)
        if count and 0 < number < self._table.count:
            _add_words(self._found, number, key)
            append(self._found, cython.address(count), 8)

    @cython.cfunc
    def _add_found(self) -> cython.void:
        self._tally.add(Rows(_COLUMNS, self._found))
        self._found = bytearray()

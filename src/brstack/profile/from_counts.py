# cython: boundscheck=False
"""Turns an engine's `Counts` into a profile, by giving each address its place."""

from collections.abc import Callable

import cython
from cython.cimports.brstack.model.layout import Bytes
from cython.cimports.brstack.profile.cells import EdgeRow, KnownRegion
from cython.cimports.brstack.util.bits import bytearray_words
from cython.cimports.brstack.util.hashing import scrambled
from cython.cimports.libc.stdint import uint64_t

from brstack.model.binary import UNKNOWN
from brstack.model.branch import TYPE_BITS
from brstack.model.counts import Alias, Counts
from brstack.profile.counts import (
    COLUMNS,
    EXECUTED,
    NO_END,
    SOURCE,
    TARGET,
    BinaryNumbers,
    Profile,
)
from brstack.profile.cut_ranges import joined
from brstack.symbols.image import Image
from brstack.symbols.space import Region, Space
from brstack.symbols.spaces import AddressSpaces
from brstack.util.rows import ALL_BITS, Rows, Tally

_EDGE = (*TARGET, *SOURCE, "detail", "count")
_RANGE = ("binary", "start", "end", "count")
_FEW_ROWS = 10_000


class _Sum:
    """Adds tables up, but for the largest: an engine's one great table has little to add up."""

    def __init__(self, columns: tuple[str, ...], summed: tuple[str, ...]) -> None:
        self._largest, self._tally = Rows(columns), Tally(columns, summed)

    def add(self, rows: Rows) -> None:
        if len(rows) > max(len(self._largest), _FEW_ROWS):
            rows, self._largest = self._largest, rows
        self._tally.add(rows)

    def take(self) -> Rows:
        rows, self._largest = self._largest, Rows(self._largest.columns)
        return rows + self._tally.rows() if len(self._tally) else rows


@cython.final
@cython.cclass
class _Places:
    """Finds the places of one process's addresses, which come in no order."""

    _space: Space
    _numbers: BinaryNumbers
    _store: bytearray
    _regions: cython.pointer[KnownRegion]

    def __init__(self, space: Space, numbers: BinaryNumbers) -> None:
        self._space, self._numbers = space, numbers
        self._store = bytearray(1024 * cython.sizeof(KnownRegion))
        self._regions = cython.cast(cython.pointer[KnownRegion], bytearray_words(self._store))

    def edges(self, data: Bytes) -> Rows:
        """From rows of EDGE_WORDS, those that have a count, as rows of _EDGE."""
        count: cython.Py_ssize_t = len(data) // 32
        result = bytearray(48 * count)
        given = cython.cast(cython.pointer[uint64_t], cython.address(data[0]))
        row: cython.pointer[uint64_t] = bytearray_words(result)
        type_bits: uint64_t = TYPE_BITS
        kept: cython.Py_ssize_t = 0
        for _ in range(count):
            if given[3]:
                self._put(given[1], row)
                self._put(given[0], row + 2)
                row[4], row[5] = given[2] & type_bits, given[3]
                row, kept = row + 6, kept + 1
            given += 4
        del result[48 * kept :]
        return Rows(_EDGE, result)

    def ranges(self, data: Bytes) -> tuple[Rows, Rows]:
        """From rows of RANGE_WORDS, those that have a count, as rows of _RANGE and of EXECUTED."""
        count: cython.Py_ssize_t = len(data) // 40
        ranges, executed = bytearray(32 * count), bytearray(32 * count)
        given = cython.cast(cython.pointer[uint64_t], cython.address(data[0]))
        row: cython.pointer[uint64_t] = bytearray_words(ranges)
        total: cython.pointer[uint64_t] = bytearray_words(executed)
        kept: cython.Py_ssize_t = 0
        for _ in range(count):
            if given[2]:
                self._put(given[0], row)
                row[2], row[3] = row[1] + (given[1] - given[0]), given[2]
                total[0], total[1] = row[0], row[1]
                total[2], total[3] = given[2] * given[3], given[2] * given[4]
                row, total, kept = row + 4, total + 4, kept + 1
            given += 5
        del ranges[32 * kept :], executed[32 * kept :]
        return Rows(_RANGE, ranges), Rows(EXECUTED, executed)

    @cython.cfunc
    @cython.inline
    def _put(self, address: uint64_t, place: cython.pointer[uint64_t]) -> cython.int:
        known = self._regions + (scrambled(address >> 22) >> 54)
        if not known[0].space_key or address - known[0].first > known[0].extent:
            first, last, region = self._space.extent(address)
            base, binary = (region.base, self._numbers(region.image.binary)) if region else (0, 0)
            known[0] = KnownRegion(self._space.key, first, last - first, base, binary)
        place[0], place[1] = known[0].binary, address - known[0].base
        return 0


class CountBuilder:
    """Sums `Counts`. Its caller keeps `spaces` up to date with the events between them."""

    def __init__(self, spaces: AddressSpaces) -> None:
        self._spaces, self._numbers = spaces, BinaryNumbers()
        self._edges, self._ranges = _Sum(_EDGE, ("count",)), _Sum(_RANGE, ("count",))
        self._pieces, self._executed = _Sum(_RANGE, ("count",)), Tally(EXECUTED, EXECUTED[2:])
        self._aliases: dict[int, Space] = {}

    def add_alias(self, alias: Alias) -> None:
        space, other = self._space(alias.pid), self._aliases.get(alias.other_pid) or Space()
        at, shift, unknown = alias.start, alias.address - alias.start, self._spaces.images[UNKNOWN]
        while at < alias.end:
            _, last, region = space.extent(at)
            end = min(last + 1, alias.end)
            base = (shift + (region.base if region else 0)) & ALL_BITS
            source = _giving(region.image if region else unknown)
            other = other.with_region(Region(at + shift, end + shift, base, source))
            at = end
        self._aliases[alias.other_pid] = other

    def add(self, counts: Counts) -> None:
        places = _Places(self._space(counts.pid), self._numbers)
        self._edges.add(places.edges(memoryview(counts.edges).cast("B")))
        for data, total in (counts.ranges, self._ranges), (counts.pieces, self._pieces):
            ranges, executed = places.ranges(memoryview(data).cast("B"))
            total.add(ranges)
            self._executed.add(executed)

    def finish(self, is_short: bool) -> Profile:
        edges = self._edges.take().sorted(*TARGET)
        branches = edges.total("count")
        ranges = joined(self._pieces.take(), self._ranges.take(), edges[*TARGET, "count"])
        return Profile(
            tuple(self._numbers.binaries),
            _paired(edges, ranges.sorted("binary", "start")),
            branches=branches,
            embedded=self._spaces.images.embedded,
            is_exact=True,
            is_short=is_short,
            executed=self._executed.rows().sorted("binary", "start"),
        )

    def _space(self, pid: int) -> Space:
        return self._aliases.get(pid) or self._spaces.of(pid)


def _giving(image: Image) -> Callable[[], Image]:
    return lambda: image


@cython.cfunc
def _paired(edges: Rows, ranges: Rows) -> Rows:
    """A profile's rows, from sorted edges and ranges. It uses up their counts.

    Each edge is given ranges that start at its target, as in a trace's profile. Which range goes
    with which edge is arbitrary, and changes the count of neither.
    """
    edge: cython.pointer[uint64_t] = bytearray_words(edges.data)
    span: cython.pointer[uint64_t] = bytearray_words(ranges.data)
    edges_left: cython.Py_ssize_t = len(edges)
    spans_left: cython.Py_ssize_t = len(ranges)
    data = bytearray(cython.sizeof(EdgeRow) * (edges_left + spans_left))
    rows = cython.cast(cython.pointer[EdgeRow], bytearray_words(data))
    no_end: uint64_t = NO_END
    no_branch: uint64_t = TYPE_BITS
    used: cython.Py_ssize_t = 0
    while edges_left or spans_left:
        has_edge: cython.bint = edges_left > 0 and not (spans_left and _precedes(span, edge))
        has_span: cython.bint = spans_left > 0 and not (edges_left and _precedes(edge, span))
        count: uint64_t = edge[5] if has_edge else span[3]
        row = rows + used
        row[0].end, row[0].detail = no_end, no_branch
        if has_span:
            count = min(count, span[3])
            row[0].target_binary, row[0].target, row[0].end = span[0], span[1], span[2]
            span[3] -= count
            if not span[3]:
                span, spans_left = span + 4, spans_left - 1
        if has_edge:
            row[0].target_binary, row[0].target = edge[0], edge[1]
            row[0].source_binary, row[0].source, row[0].detail = edge[2], edge[3], edge[4]
            edge[5] -= count
            if not edge[5]:
                edge, edges_left = edge + 6, edges_left - 1
        row[0].count = count
        used += 1
    del data[cython.sizeof(EdgeRow) * used :]
    return Rows(COLUMNS, data)


@cython.cfunc
@cython.exceptval(check=False)
def _precedes(one: cython.pointer[uint64_t], other: cython.pointer[uint64_t]) -> cython.bint:
    """Compares two places."""
    return one[0] < other[0] or (one[0] == other[0] and one[1] < other[1])

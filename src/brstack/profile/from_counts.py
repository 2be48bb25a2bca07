# cython: boundscheck=False
"""Turns an engine's `Counts` into a profile, by giving each address its place."""

from collections.abc import Callable

import cython
from cython.cimports.brstack.profile.cells import EdgeRow
from cython.cimports.brstack.util.bits import bytearray_words
from cython.cimports.libc.stdint import uint64_t

from brstack.model.binary import UNKNOWN
from brstack.model.branch import TYPE_BITS
from brstack.model.counts import EDGE_WORDS, RANGE_WORDS, Alias, Counts
from brstack.model.runs import Buffer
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


class CountBuilder:
    """Sums `Counts`. Its caller keeps `spaces` up to date with the events between them."""

    def __init__(self, spaces: AddressSpaces) -> None:
        self._spaces, self._numbers = spaces, BinaryNumbers()
        self._edges, self._ranges = Tally(_EDGE, ("count",)), Tally(_RANGE, ("count",))
        self._executed = Tally(EXECUTED, EXECUTED[2:])
        self._pieces = Tally(_RANGE, ("count",))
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
        edges = Rows(EDGE_WORDS, bytearray(counts.edges))
        edges = edges.where(edges["count"])
        ends = [self._places(counts.pid, edges[end]) for end in ("target", "source")]
        kinds = edges["flags"].bits(0, TYPE_BITS)
        self._edges.add(Rows.join(*ends, kinds, edges["count"]).named(*_EDGE))
        self._add_ranges(counts.pid, counts.ranges, self._ranges)
        self._add_ranges(counts.pid, counts.pieces, self._pieces)

    def _add_ranges(self, pid: int, data: Buffer, tally: Tally) -> None:
        ranges = Rows(RANGE_WORDS, bytearray(data))
        ranges = ranges.where(ranges["count"])
        starts = self._places(pid, ranges["start"])
        rows = Rows.join(starts, _ends(starts, ranges), ranges["count"])
        tally.add(rows.named(*_RANGE))
        executed = ranges[EXECUTED[2:]].scaled(ranges["count"])
        self._executed.add(Rows.join(starts, executed).named(*EXECUTED))

    def finish(self, is_short: bool) -> Profile:
        edges = self._edges.rows().sorted(*TARGET)
        branches = edges.total("count")
        ranges = joined(self._pieces.rows(), self._ranges.rows(), edges[*TARGET, "count"])
        return Profile(
            tuple(self._numbers.binaries),
            _paired(edges, ranges.sorted("binary", "start")),
            branches=branches,
            embedded=self._spaces.images.embedded,
            is_exact=True,
            is_short=is_short,
            executed=self._executed.rows(),
        )

    def _space(self, pid: int) -> Space:
        return self._aliases.get(pid) or self._spaces.of(pid)

    def _places(self, pid: int, addresses: Rows) -> Rows:
        space = self._space(pid)
        places = Rows.join(addresses, addresses).named("binary", "offset")
        cells: cython.pointer[uint64_t] = bytearray_words(places.data)
        known: dict[Region | None, tuple[int, int]] = {None: (0, 0)}
        first: uint64_t = 1
        last: uint64_t = 0
        base: uint64_t = 0
        binary: uint64_t = 0
        row: cython.Py_ssize_t
        for row in range(len(places)):
            address: uint64_t = cells[2 * row]
            if not first <= address <= last:
                first, last, region = space.extent(address)
                if region is not None and region not in known:
                    known[region] = region.base, self._numbers(region.image.binary)
                base, binary = known[region]
            cells[2 * row], cells[2 * row + 1] = binary, address - base
        return places


def _giving(image: Image) -> Callable[[], Image]:
    return lambda: image


@cython.cfunc
def _ends(starts: Rows, ranges: Rows) -> Rows:
    """Where the ranges end, as offsets in the binaries where they start."""
    ends, others = ranges["end"], Rows.join(starts["offset"], ranges["start"])
    cells: cython.pointer[uint64_t] = bytearray_words(ends.data)
    other: cython.pointer[uint64_t] = bytearray_words(others.data)
    row: cython.Py_ssize_t
    for row in range(len(ends)):
        cells[row] += other[2 * row] - other[2 * row + 1]
    return ends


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

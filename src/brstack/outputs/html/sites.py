"""Sums a profile's edges by the branch instruction that they leave, for the page's table."""

from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import accumulate
from typing import NamedTuple

from brstack.model.branch import INTERRUPTIONS, BranchType
from brstack.profile.counts import SOURCE, TARGET
from brstack.profile.functions import FunctionProfile
from brstack.util.rows import Rows

# Without its binary, a branch whose type was not saved may be conditional too.
_MAY_FALL_THROUGH = BranchType.COND, BranchType.COND_CALL, BranchType.COND_RET, BranchType.UNKNOWN


class Site(NamedTuple):
    """One branch instruction that was taken `times` times.

    Its taken rate is `left` out of `reached`: the ranges that end at it, out of those that hold it.
    Both are 0 unless it may fall through. Each target is a binary, an offset and a count.
    """

    binary: int
    offset: int
    type: int
    times: int
    mispredicts: int
    left: int
    reached: int
    targets: list[tuple[int, ...]]


def hottest_sites(functions: FunctionProfile, most: int) -> tuple[list[Site], int]:
    """The sites that were taken most, and how many there are in all."""
    edges, sums = functions.profile.with_sources(), ("count", "mispredicts")
    edges = Rows.join(edges[SOURCE], functions.symbolizer.types(edges), edges[*TARGET, *sums])
    edges = edges.summing(*sums).sorted("count", descending=True)
    sites = edges[*SOURCE, "type", *sums].summing(*sums).sorted("count", descending=True)
    targets: dict[tuple[int, ...], list[tuple[int, ...]]] = {
        row[:3]: [] for row in sites.head(most)
    }
    interrupted: Counter[tuple[int, ...]] = Counter()
    for row in edges:
        if row[:3] in targets:
            targets[row[:3]].append(row[3:6])
        if row[2] in INTERRUPTIONS:
            interrupted[row[:2]] += row[5]
    ranges, found = _Ranges(functions.profile.ranges()), []
    for binary, offset, kind, times, mispredicts in sites.head(most):
        left, reached = ranges.at(binary, offset) if kind in _MAY_FALL_THROUGH else (0, 0)
        # An interrupted instruction runs only after the return from the interrupt.
        put_off = min(left, interrupted[binary, offset])
        counts = times, mispredicts, left - put_off, reached - put_off
        found.append(Site(binary, offset, kind, *counts, targets[binary, offset, kind]))
    return found, len(sites)


class _Ranges:
    """Counts the ranges at any offset, from running totals of their starts and their ends."""

    def __init__(self, ranges: Rows) -> None:
        self._starts, self._started = self._running(ranges, "start")
        self._ends, self._ended = self._running(ranges, "end")

    def at(self, binary: int, offset: int) -> tuple[int, int]:
        """Those that end there, and those that hold it."""
        place = binary, offset
        earlier = self._ended[bisect_left(self._ends, place)]
        ending = self._ended[bisect_right(self._ends, place)] - earlier
        return ending, self._started[bisect_right(self._starts, place)] - earlier

    @staticmethod
    def _running(ranges: Rows, side: str) -> tuple[list[tuple[int, ...]], list[int]]:
        rows = ranges["binary", side, "count"].summing("count").sorted("binary", side)
        return list(rows["binary", side]), [0, *accumulate(rows.column("count"))]

"""Finds loops, and how often they go round, in the flow of control that was seen.

A block runs from one branch target to the next. A loop is a set of blocks that all reach one
another, and its head is where it is entered most. Inner loops are those that remain without the
head. This needs no dominators, which the gaps in a sampled flow would upset.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from brstack.model.branch import JUMPS, RETURNS, BranchType
from brstack.profile.counts import SOURCE, TARGET, Profile
from brstack.profile.symbolizer import Symbolizer
from brstack.util.rows import Rows

_RETURNS = RETURNS | {BranchType.SYSRET}
_LONGEST_CALL = 15
# Stands for a caller, or any other place that is no block of the binary.
ELSEWHERE = -1


class Loop(NamedTuple):
    """One loop, named by its head: the block where it is entered most.

    `iterations` counts runs of the head. An outermost loop has a `depth` of 1.
    """

    binary: int
    head: int
    iterations: int
    entries: int
    depth: int


class GraphLoop(NamedTuple):
    """A loop among numbered blocks. Its `body` holds its head, and those of its inner loops."""

    head: int
    body: set[int]
    iterations: int
    entries: int
    depth: int


class _Edge(NamedTuple):
    target: int
    end: int
    times: int
    source: int
    kind: int


def find_loops(profile: Profile, symbolizer: Symbolizer) -> Iterator[Loop]:
    # Branches and ranges are sampled alike only in edges that have both.
    edges = profile.with_ranges()
    rows = Rows.join(
        edges[*TARGET, "end", "count", *SOURCE],
        symbolizer.types(edges),
        symbolizer.locate(edges[SOURCE])["symbol"],
        symbolizer.locate(edges[TARGET])["symbol", "symbol_offset"],
    )
    by_binary: defaultdict[int, list[_Edge]] = defaultdict(list)
    for binary, target, end, count, source_binary, source, kind, leaves, enters, offset in rows:
        if kind == BranchType.UNKNOWN and enters and offset:
            # Without types, symbols tell most jumps and returns from calls.
            is_local = (source_binary, leaves) == (binary, enters)
            kind = BranchType.UNCOND if is_local else BranchType.RET
        if kind in JUMPS and source_binary != binary:
            kind = BranchType.CALL
        by_binary[binary].append(_Edge(target, end, count, source, kind))
    for binary, own in by_binary.items():
        yield from _loops(binary, own)


def _loops(binary: int, edges: list[_Edge]) -> Iterator[Loop]:
    starts = sorted({edge.target for edge in edges})
    for head, _, iterations, entries, depth in nested_loops(_inflows(starts, edges)):
        yield Loop(binary, starts[head], iterations, entries, depth)


def nested_loops(inflows: list[dict[int, int]]) -> Iterator[GraphLoop]:
    """Takes, for each block, how often control came to it from each other, or from ELSEWHERE."""
    waiting = [(set(range(len(inflows))), 1)]
    while waiting:
        region, depth = waiting.pop()
        for body in _cycles(region, inflows):
            entries = {
                block: sum(n for before, n in inflows[block].items() if before not in body)
                for block in body
            }
            # If no entry was sampled, the first block: the busiest may be an inner loop's head.
            head = max(sorted(body), key=entries.__getitem__)
            iterations = sum(inflows[head].values())
            yield GraphLoop(head, body, iterations, sum(entries.values()), depth)
            waiting.append((body - {head}, depth + 1))


def _inflows(starts: list[int], edges: list[_Edge]) -> list[dict[int, int]]:
    """For each block, how often control came from each other. A call is passed over."""
    inflows: list[dict[int, int]] = [{} for _ in starts]
    falls = [0] * (len(starts) + 1)
    last_run = [0] * len(starts)
    for target, end, count, _, _ in edges:
        first, last = bisect_left(starts, target), bisect_right(starts, end) - 1
        falls[first + 1] += count
        falls[last + 1] -= count
        last_run[last] = max(last_run[last], end)
    for target, _, count, source, kind in edges:
        block, before = bisect_left(starts, target), ELSEWHERE
        if kind in JUMPS:
            before = bisect_right(starts, source) - 1
        elif kind in _RETURNS and block and target - last_run[block - 1] <= _LONGEST_CALL:
            before = block - 1
        inflows[block][before] = inflows[block].get(before, 0) + count
    for block, count in enumerate(accumulate(falls)):
        if count:
            inflows[block][block - 1] = inflows[block].get(block - 1, 0) + count
    return inflows


def _cycles(region: set[int], neighbours: list[dict[int, int]]) -> Iterator[set[int]]:
    """The strongly connected components that have a cycle, by the path-based method."""
    unseen = set(region)
    while unseen:
        root = unseen.pop()
        # The blocks not yet in a component, their places there, and where components may begin.
        pending, places, bounds = [root], {root: 0}, [0]
        path = [(root, iter(neighbours[root]))]
        while path:
            block, rest = path[-1]
            for other in rest:
                if other in unseen:
                    unseen.remove(other)
                    places[other] = len(pending)
                    bounds.append(len(pending))
                    pending.append(other)
                    path.append((other, iter(neighbours[other])))
                    break
                while other in places and bounds[-1] > places[other]:
                    bounds.pop()
            else:
                path.pop()
                if bounds[-1] == places[block]:
                    component = set(pending[bounds[-1] :])
                    del pending[bounds.pop() :]
                    for member in component:
                        del places[member]
                    if len(component) > 1 or block in neighbours[block]:
                        yield component

"""Finds loops, and how often they go round, in the flow of control that was seen."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from brstack.analysis.places import Places
from brstack.model.branch import BranchType
from brstack.model.profile import COUNT, END, NO_END, SOURCE, SOURCE_BINARY, TARGET, TARGET_BINARY
from brstack.model.rows import Rows

_JUMPS = (BranchType.COND, BranchType.UNCOND, BranchType.IND)
_RETURNS = (BranchType.RET, BranchType.COND_RET, BranchType.SYSRET, BranchType.ERET)
_LONGEST_CALL = 15


class Loop(NamedTuple):
    """`head` is the lowest position, and `latch` the last branch back to it."""

    binary: int
    head: int
    latch: int
    iterations: int
    entries: int


def find_loops(traces: Rows, places: Places) -> list[Loop]:
    # Branches and ranges are sampled alike only in traces that have both.
    traces = traces.where(traces.select(END).between(0, NO_END - 1))
    rows = Rows.join(
        traces.select(SOURCE_BINARY, SOURCE, TARGET_BINARY, TARGET, END, COUNT),
        places.types(traces),
        places.locate(traces.select(SOURCE_BINARY, SOURCE)).select(1),
        places.locate(traces.select(TARGET_BINARY, TARGET)).select(1),
    )
    flows: defaultdict[int, _Flow] = defaultdict(_Flow)
    for source_binary, source, binary, target, end, count, kind, caller, callee in rows:
        flow = flows[binary]
        flow.ends[target].add(end)
        flow.started[target] += count
        flow.ended[end] += count
        is_local = source_binary == binary and caller == callee
        # With neither a type nor a symbol, a jump cannot be told from a call or a return.
        if is_local and (kind in _JUMPS or (kind == BranchType.UNKNOWN and caller)):
            flow.jumps[source].add(target)
            if target <= source:
                flow.backward[target][source] += count
            else:
                flow.forward.append((target, source, count))
        if kind not in _JUMPS and kind not in _RETURNS:
            flows[source_binary].calls.add(source)
    return [Loop(binary, *loop) for binary, flow in flows.items() for loop in flow.loops()]


class _Flow:
    """One binary's ranges, and the branches between them."""

    def __init__(self) -> None:
        self.ends: defaultdict[int, set[int]] = defaultdict(set)
        self.started: Counter[int] = Counter()
        self.ended: Counter[int] = Counter()
        self.jumps: defaultdict[int, set[int]] = defaultdict(set)
        self.backward: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self.forward: list[tuple[int, int, int]] = []
        self.calls: set[int] = set()

    def loops(self) -> Iterator[tuple[int, int, int, int]]:
        starts, ends = sorted(self.started), sorted(self.ended)
        started = [0, *accumulate(self.started[start] for start in starts)]
        ended = [0, *accumulate(self.ended[end] for end in ends)]
        self.forward.sort()
        for head, sources in self.backward.items():
            latches = self._reached(head, set(sources), starts)
            if not latches:
                continue
            latch = max(latches)
            iterations = started[bisect_right(starts, head)] - ended[bisect_left(ends, head)]
            inside = slice(*(bisect_left(self.forward, (at + 1,)) for at in (head, latch)))
            jumped_in = sum(count for _, source, count in self.forward[inside] if source < head)
            repeats = sum(sources[source] for source in latches)
            yield head, latch, iterations, iterations - repeats + jumped_in

    def _reached(self, head: int, wanted: set[int], starts: list[int]) -> set[int]:
        """Those of the branches that control reached from the head without going below it.

        A jump back from code that was moved out of line is not among them.
        """
        found: set[int] = set()
        seen = {head}
        waiting = [head]
        while waiting and found != wanted:
            for end in self.ends.get(waiting.pop(), ()):
                if end in wanted:
                    found.add(end)
                onward = {target for target in self.jumps.get(end, ()) if target > head}
                if end in self.calls:
                    after = bisect_right(starts, end)
                    onward.update(
                        at for at in starts[after : after + 1] if at <= end + _LONGEST_CALL
                    )
                waiting += onward - seen
                seen |= onward
        return found

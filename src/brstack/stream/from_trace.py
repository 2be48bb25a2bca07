"""Turns a complete trace into samples, or into runs that a profile can be built from."""

from collections.abc import Iterable, Iterator

from brstack.model.events import Event, Exit
from brstack.model.filters import BranchFilter
from brstack.model.runs import STARTS, STOPS, RunBatch
from brstack.stream.pieces import Cutter, relabel_as_samples
from brstack.stream.sample import Sampler

DEPTH = 32


def as_samples(
    events: Iterable[Event],
    period: int = DEPTH,
    depth: int = DEPTH,
    branch_filter: BranchFilter = BranchFilter.ANY,
) -> Iterator[Event]:
    """What `record -c PERIOD` would have taken. The defaults hold every branch once."""
    cutter = Cutter()
    samplers: dict[int, Sampler] = {}
    for event in events:
        if not isinstance(event, RunBatch):
            if isinstance(event, Exit) and event.tid in samplers:
                yield from _taken(samplers.pop(event.tid), at_gap=True)
            yield event
            continue
        for piece in cutter.cut(event):
            if piece.tid not in samplers:
                samplers[piece.tid] = Sampler(branch_filter, depth, period)
            sampler, fed = samplers[piece.tid], 0
            if piece.flags & STARTS:
                sampler.mark_gap()
            runs = RunBatch(piece.headers, piece.entries)
            while (fed := sampler.feed(runs, fed)) < len(runs):
                yield from _taken(sampler, at_gap=False)
            yield from _taken(sampler, at_gap=bool(piece.flags & STOPS))
    for sampler in samplers.values():
        yield from _taken(sampler, at_gap=True)


def _taken(sampler: Sampler, at_gap: bool) -> Iterator[RunBatch]:
    if at_gap:
        sampler.mark_gap()
    samples = sampler.take()
    if len(samples):
        samples.headers = headers = bytearray(samples.headers)
        relabel_as_samples(headers)
        yield samples

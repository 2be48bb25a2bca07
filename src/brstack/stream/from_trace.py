"""Puts a complete trace in the forms that the consumers of samples take."""

from collections.abc import Iterable, Iterator

from brstack.model.events import Event, Exit
from brstack.model.filters import BranchFilter
from brstack.model.runs import CONTIGUOUS, ENTRY, LOOKS_AHEAD, STARTS, STOPS, RunBatch
from brstack.stream.pieces import Cutter, Piece, relabel_as_samples
from brstack.stream.sample import Sampler

DEPTH = 32


def as_samples(events: Iterable[Event], period: int = DEPTH, depth: int = DEPTH) -> Iterator[Event]:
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
                samplers[piece.tid] = Sampler(BranchFilter.ANY, depth, period)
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


class Joiner:
    """Rewrites a trace so that the range between two runs of a thread lies within one."""

    def __init__(self) -> None:
        self._cutter = Cutter()
        self._held: dict[int, tuple[Piece, bytes]] = {}

    def join(self, batch: RunBatch) -> Iterator[RunBatch]:
        for piece in self._cutter.cut(batch):
            before, held = self._held.pop(piece.tid, (piece, b""))
            if held and piece.flags & STARTS:
                yield before.as_run(held, CONTIGUOUS)
                held = b""
            entries = held + piece.entries
            if entries and piece.flags & STOPS:
                yield piece.as_run(entries, CONTIGUOUS)
            elif entries:
                self._held[piece.tid] = piece._replace(entries=_NONE), entries[-ENTRY.size :]
                yield piece.as_run(entries, CONTIGUOUS | LOOKS_AHEAD)

    def flush(self) -> list[RunBatch]:
        held, self._held = self._held, {}
        return [piece.as_run(entry, CONTIGUOUS) for piece, entry in held.values()]


_NONE = memoryview(b"")

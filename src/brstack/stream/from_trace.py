"""Turns a complete trace into samples, or into runs that a profile can be built from."""

from collections.abc import Iterable, Iterator

from brstack.model.branch import TYPE_BITS
from brstack.model.events import Event, Exit
from brstack.model.filters import BranchFilter
from brstack.model.runs import CONTIGUOUS, ENTRY, LOOKS_AHEAD, STARTS, STOPS, RunBatch
from brstack.stream.pieces import Cutter, Piece, relabel_as_samples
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


class Joiner:
    """Rewrites a trace so that all the code that ran lies between two entries of one run.

    A run repeats the last entry of the one before it, and gains one that ends the range before a
    gap. With `marks_starts`, it also gains one that begins the range after a gap: an entry with
    source 0 and every type bit set.
    """

    def __init__(self, marks_starts: bool) -> None:
        self._marks_starts = marks_starts
        self._cutter = Cutter()
        # Each thread's latest piece, and its last entry.
        self._held: dict[int, tuple[Piece, bytes]] = {}

    def join(self, batch: RunBatch) -> Iterator[RunBatch]:
        for piece in self._cutter.cut(batch):
            before, held = self._held.pop(piece.tid, (piece, b""))
            if piece.flags & STARTS:
                if held:
                    yield before.as_run(held, CONTIGUOUS)
                held = ENTRY.pack(0, piece.start, TYPE_BITS) if self._marks_starts else b""
            if not (entries := held + piece.entries):
                continue
            if piece.flags & STOPS:
                entries += ENTRY.pack((piece.end - 1) % 2**64, 0, 0)
            else:
                self._held[piece.tid] = piece._replace(entries=_NONE), entries[-ENTRY.size :]
            yield piece.as_run(entries, CONTIGUOUS | LOOKS_AHEAD)

    def flush(self) -> list[RunBatch]:
        held, self._held = self._held, {}
        return [piece.as_run(entry, CONTIGUOUS) for piece, entry in held.values()]


_NONE = memoryview(b"")

"""The code that a trace ran between a gap and the nearest branch, which no two branches enclose."""

from collections.abc import Iterator

from brstack.model.events import Event
from brstack.model.runs import CONTIGUOUS, ENTRY, LOOKS_AHEAD, STARTS, STOPS, RunBatch
from brstack.stream.pieces import Cutter, Piece


class LooseEnds:
    """Gives a run for each such range. Its one branch has no source, and `added` counts those."""

    def __init__(self, tid: int | None) -> None:
        self.added = 0
        self._tid = tid
        self._cutter = Cutter()
        self._unbranched: set[int] = set()

    def of(self, event: Event) -> Iterator[RunBatch]:
        if isinstance(event, RunBatch) and event.is_traced:
            for piece in self._cutter.cut(event):
                if self._tid in (None, piece.tid):
                    yield from self._ends(piece)

    def _ends(self, piece: Piece) -> Iterator[RunBatch]:
        latest = piece.start
        if piece.flags & STARTS:
            self._unbranched.add(piece.tid)
        if piece.entries:
            if piece.tid in self._unbranched:
                self._unbranched.remove(piece.tid)
                yield self._range(piece, piece.start, ENTRY.unpack_from(piece.entries)[0])
            latest = ENTRY.unpack(piece.entries[-ENTRY.size :])[1]
        if piece.flags & STOPS and piece.end > latest:
            yield self._range(piece, latest, piece.end - 1)

    def _range(self, piece: Piece, start: int, end: int) -> RunBatch:
        self.added += 1
        entries = ENTRY.pack(0, start, 0) + ENTRY.pack(end, 0, 0)
        return piece.as_run(entries, CONTIGUOUS | LOOKS_AHEAD)

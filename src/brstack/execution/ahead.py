"""Replays a long trace on another core, while this one follows its calls."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from brstack.execution.replay import ExecutedPiece, Execution
from brstack.execution.span import Span
from brstack.model.branch import Branch, BranchType
from brstack.model.events import Comm, Event, TraceError
from brstack.model.runs import RunBatch
from brstack.stream.pieces import Piece
from brstack.util.workers import fork_map

_NO_ENTRIES = memoryview(b"")
_TYPES = {None: None} | {each.value: each for each in BranchType}


class _Step(NamedTuple):
    """An executed piece, with the spans that are new in it. Plain tuples are quick to send."""

    piece: tuple[int, int, int, int, int]
    headers: bytearray
    numbers: bytes
    first: int
    spans: list[tuple[int, bytes, bytes, tuple[int, ...] | None, int | None, str]]
    # The spans before this one will not be needed again.
    first_kept: int


class ExecutionAhead(Execution):
    """An execution with no range. Its pieces have no entries, and its choice counts nothing."""

    def __iter__(self) -> Iterator[ExecutedPiece | TraceError | Comm]:
        spans, kept = self.spans, 0
        with fork_map(lambda worker: self._sent() if worker else (), 2) as (_, received):
            for events, item in received:
                for event in events:
                    self.images.apply(event)
                if not isinstance(item, _Step):
                    yield item
                    continue
                table = self.images.table(item.piece[0])
                space = table.space
                blank = Span(0, b"", b"", None, None, "", table, space)
                spans[kept : item.first_kept] = [blank] * (item.first_kept - kept)
                kept = item.first_kept
                spans += [
                    Span(at, sizes, code, _branch(to), _TYPES[last], error, table, space)
                    for at, sizes, code, to, last, error in item.spans
                ]
                piece = Piece(*item.piece, _NO_ENTRIES, item.headers)
                yield ExecutedPiece(piece, item.numbers, item.first)

    def _sent(self) -> Iterator[tuple[list[Event], _Step | TraceError | Comm]]:
        """Each item, after the events that came before it."""
        passed: list[Event] = []
        self._events, known = noting(self._events, passed), 0
        for item in super().__iter__():
            if isinstance(item, ExecutedPiece):
                new, known = self.spans[known:], len(self.spans)
                plain = [
                    (at, sizes, code, to and tuple(to), None if last is None else last.value, error)
                    for at, sizes, code, to, last, error, _, _ in new
                ]
                (pid, tid, flags, start, end, _, headers), numbers, first = item
                head = pid, tid, flags, start, end
                yield passed, _Step(head, headers, numbers, first, plain, self.table.first_kept)
            else:
                yield passed, item
            passed.clear()


def _branch(words: tuple[int, ...] | None) -> Branch | None:
    return Branch._make(words) if words else None


def noting(events: Iterable[Event], passed: list[Event]) -> Iterator[Event]:
    """Adds each event but the runs to a list, as it goes by."""
    for event in events:
        if not isinstance(event, RunBatch):
            passed.append(event)
        yield event

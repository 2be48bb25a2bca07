"""One of two traces that are compared: replayed in this process, or in another."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from brstack.execution.ahead import noting
from brstack.execution.backtrace import BacktraceFrame
from brstack.execution.calls import CallStacks
from brstack.execution.endings import Endings
from brstack.execution.parting.keys import BranchKeys
from brstack.execution.parting.matching import Cursor
from brstack.execution.replay import ExecutedPiece, Execution, ThreadChoice
from brstack.execution.span import Span
from brstack.model.events import Event
from brstack.model.runs import RunBatch
from brstack.symbols.blocks import ProcessImages

_EXTENT = struct.Struct("=4Q")


class Extent(NamedTuple):
    """Where a span lies. Without a branch, `source` is its end and `target` is 0."""

    start: int
    source: int
    target: int
    instructions: int


class Stretch(NamedTuple):
    """An executed piece in a form that can be sent, with what is known of the spans new in it."""

    pid: int
    tid: int
    first: int
    numbers: bytes
    keys: bytes
    extents: bytes


class Stretches:
    """Turns each executed piece into a stretch."""

    def __init__(self, execution: Execution, keys: BranchKeys) -> None:
        self._spans, self._keys, self._known = execution.spans, keys, 0

    def of(self, item: ExecutedPiece) -> Stretch:
        new, self._known = self._spans[self._known :], len(self._spans)
        piece, extents = item.piece, b"".join(map(_extent, new))
        return Stretch(piece.pid, piece.tid, item.first, item.numbers, self._keys.of(new), extents)


def _extent(span: Span) -> bytes:
    source, target, _ = span.branch or (span.end, 0, 0)
    return _EXTENT.pack(span.start, source, target, len(span.sizes))


def sent(
    events: Iterable[Event], images: ProcessImages, choice: ThreadChoice, keys: BranchKeys
) -> Iterator[Stretch | Event]:
    """A thread's stretches, and between them every event but the runs."""
    passed: list[Event] = []
    execution = Execution(noting(events, passed), images, choice)
    stretches = Stretches(execution, keys)
    for item in execution:
        yield from passed
        passed.clear()
        if isinstance(item, ExecutedPiece):
            yield stretches.of(item)
    yield from passed


class Side(ABC):
    """Where one of the threads has got to. A subclass gives it its stretches."""

    def __init__(self, images: ProcessImages) -> None:
        self.images, self.endings = images, Endings(images)
        self.cursor = Cursor()
        self.stretch = Stretch(0, 0, 0, b"", b"", b"")
        self._extents = bytearray()

    def advance(self) -> bool:
        """Moves to a branch that counts. If none is left, it stays in the last stretch."""
        self.cursor.skip()
        while self.cursor.is_spent:
            if (stretch := self._next()) is None:
                return False
            self.cursor.keys.extend(stretch.keys)
            self._extents += stretch.extents
            if stretch.numbers:
                self.stretch = stretch
                self.cursor.numbers, self.cursor.at = stretch.numbers, 0
                self.cursor.skip()
        return True

    def here(self) -> tuple[Extent, int]:
        """The span at the cursor, or else the last; and the number of its first instruction."""
        numbers = memoryview(self.stretch.numbers).cast("I")[: self.cursor.at + 1]
        spans = [
            Extent._make(_EXTENT.unpack_from(self._extents, n * _EXTENT.size)) for n in numbers
        ]
        *before, span = spans or [Extent(0, 0, 0, 0)]
        return span, self.stretch.first + sum(each.instructions for each in before)

    @abstractmethod
    def _next(self) -> Stretch | None: ...


class ReceivedSide(Side):
    def __init__(self, items: Iterator[Stretch | Event], images: ProcessImages) -> None:
        super().__init__(images)
        self._items = items

    def _next(self) -> Stretch | None:
        for item in self._items:
            if isinstance(item, Stretch):
                return item
            self.images.apply(item)
            self.endings.apply(item)
        return None


class OwnSide(Side):
    """Also follows the call stack, as far as the cursor."""

    def __init__(
        self, events: Iterable[Event], images: ProcessImages, choice: ThreadChoice, keys: BranchKeys
    ) -> None:
        super().__init__(images)
        execution = Execution(self._noting(events), images, choice)
        self._items, self._stretches = iter(execution), Stretches(execution, keys)
        self._stacks = CallStacks(execution, has_changes=False)
        self._piece: ExecutedPiece | None = None

    def backtrace(self, address: int | None) -> list[BacktraceFrame]:
        if piece := self._piece:
            self._stacks.follow(piece._replace(numbers=piece.numbers[: 4 * self.cursor.at]))
        return self._stacks.backtrace(self.stretch.tid, address)

    def _noting(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if not isinstance(event, RunBatch):
                self.endings.apply(event)
            yield event

    def _next(self) -> Stretch | None:
        if self._piece:
            self._stacks.follow(self._piece)
            self._piece = None
        for item in self._items:
            if isinstance(item, ExecutedPiece):
                self._piece = item
                return self._stretches.of(item)
            self._stacks.follow(item)
        return None

"""Keeps only the parts of a trace in which some function is on the call stack."""

from collections.abc import Iterator

from brstack.execution.call_stack import CHANGE, CallStack
from brstack.execution.span_table import SpanTable
from brstack.execution.stack_effects import StackEffects
from brstack.model.events import Comm, Event, Exit, Lost, TraceError
from brstack.model.runs import ENTRY, STARTS, STOPS, RunBatch
from brstack.stream.pieces import Cutter, Piece
from brstack.symbols.blocks import ProcessImages


class InsideFunction:
    """The filter behind `trace --function`.

    `name` is any of its symbols, mangled or not, with or without its C++ parameters.
    """

    def __init__(self, name: str, images: ProcessImages) -> None:
        self._images, self._cutter, self._spans = images, Cutter(), SpanTable(images)
        self._table = StackEffects(self._spans.spans, name)
        self._stacks: dict[int, CallStack] = {}

    @property
    def was_reached(self) -> bool:
        return self._table.has_seen_wanted

    def apply(self, event: Event) -> Iterator[Event]:
        if isinstance(event, RunBatch):
            for piece in self._cutter.cut(event):
                yield from self._parts(piece)
            return
        self._images.apply(event)
        if isinstance(event, Exit) or (isinstance(event, Comm) and event.is_exec):
            self._stacks.pop(event.tid, None)
        elif isinstance(event, Lost | TraceError) and event.tid in self._stacks:
            self._stacks[event.tid].lose_track()
        yield event

    def _parts(self, piece: Piece) -> Iterator[RunBatch]:
        if piece.tid not in self._stacks:
            self._stacks[piece.tid] = CallStack(self._table, self._spans.spans, True)
        stack, numbers = self._stacks[piece.tid], self._spans.numbers(piece)
        first = 0 if stack.is_wanted else None
        start = piece.start if piece.flags & STARTS else None
        began = 0
        changes = stack.follow(piece, numbers, self._images.spaces.of(piece.pid))
        for *_, time, entries, is_wanted, _ in CHANGE.iter_unpack(changes):
            if is_wanted:
                first, start = entries, piece.start
                if entries:
                    start = ENTRY.unpack_from(piece.entries, (entries - 1) * ENTRY.size)[1]
                began = time
                continue
            if entries and first is not None:
                # The branch that leaves has run, but where it leads is not part of the trace.
                leaving = self._spans.spans[memoryview(numbers).cast("I")[entries - 1]]
                yield piece.part(first, entries - 1, start, leaving.end, began, time)
            first = None
        if first is not None:
            end = piece.end if piece.flags & STOPS else None
            yield piece.part(first, piece.entry_count, start, end, began)

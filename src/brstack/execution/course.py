"""Gathers what `info` says of a trace alone, while something else reads it."""

from collections.abc import Iterator

from brstack.execution.endings import Endings
from brstack.execution.span_table import SpanTable
from brstack.model.errors import UnsupportedError
from brstack.model.events import Event
from brstack.model.runs import RunBatch
from brstack.stream.pieces import Cutter, Piece
from brstack.symbols.blocks import ProcessImages
from brstack.symbols.spaces import AddressSpaces


class Course:
    """The course of a run: its signals, its endings and, if asked, its number of instructions.

    That is None if the code of any is not at hand.
    """

    def __init__(self, spaces: AddressSpaces, machine: str, counts: bool) -> None:
        self._images = ProcessImages(spaces, machine)
        self._table = SpanTable(self._images)
        self.endings = Endings(self._images)
        self.instructions = 0 if counts else None

    def watch(self, events: Iterator[Event]) -> Iterator[Event]:
        cutter = Cutter()
        for event in events:
            if isinstance(event, RunBatch):
                for piece in cutter.cut(event):
                    self.endings.follow(piece)
                    self._count(piece)
            else:
                self._images.apply(event)
                self.endings.apply(event)
            yield event

    def _count(self, piece: Piece) -> None:
        if self.instructions is not None:
            try:
                self.instructions += self._table.count(self._table.numbers(piece))
            except UnsupportedError:
                self.instructions = None
            if self._table.flawed:
                self.instructions = None

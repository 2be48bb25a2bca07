"""Puts a keeper between an engine and its sink."""

from typing import TYPE_CHECKING, cast

from brstack.engines.common.request import SampleSink, Sink, TraceSink
from brstack.keeping.keeper import Keeper
from brstack.model.events import Event

if TYPE_CHECKING:
    from brstack.stream.accuracy import AccuracyMeter
    from brstack.stream.logged import LoggedRuns


class KeepingSink:
    """Offers whatever the sink behind it does."""

    def __init__(self, keeper: Keeper, sink: Sink) -> None:
        self._keeper, self._sink = keeper, sink
        self.background = sink.background

    @property
    def meter(self) -> "AccuracyMeter":
        return cast(SampleSink, self._sink).meter

    def write(self, event: Event) -> None:
        self._sink.write(self._keeper.follow(event))

    def write_logged(self, runs: "LoggedRuns") -> None:
        cast(TraceSink, self._sink).write_logged(runs)

    def end_round(self) -> None:
        self._keeper.sweep()
        self._sink.end_round()

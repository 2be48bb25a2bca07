"""Where the engine's events and warnings go."""

from collections.abc import Callable
from typing import cast

from brstack.engines.common.request import SampleSink, Sink, TraceSink
from brstack.model.errors import warn
from brstack.model.events import Event
from brstack.stream.accuracy import AccuracyMeter
from brstack.stream.logged import LoggedRuns


class Output:
    """Passes an engine's events to its sink, and survives a full disk or a closed pipe.

    Once the sink has failed, events are dropped: that must not stop the program.
    """

    def __init__(self, sink: Sink, is_trace: bool = False) -> None:
        self.is_trace = is_trace
        self.has_failed = False
        # No event may be older than this.
        self.earliest = 0
        self._sink = sink
        self._warnings: set[str] = set()
        self._round_began = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._sink.background and self._sink.background.is_busy)

    @property
    def is_behind(self) -> bool:
        return bool(self._sink.background and self._sink.background.is_behind)

    @property
    def meter(self) -> AccuracyMeter:
        """Only for samples."""
        return cast(SampleSink, self._sink).meter

    def write(self, event: Event) -> None:
        self._try(lambda: self._sink.write(event))

    def write_logged(self, runs: LoggedRuns) -> None:
        """Only for a trace."""
        self._try(lambda: cast(TraceSink, self._sink).write_logged(runs))

    def end_round(self, now: int) -> None:
        self._try(self._sink.end_round)
        self.earliest, self._round_began = self._round_began, now

    def warn(self, text: str, like: str = "") -> None:
        """Says only the first of those that are alike."""
        if (like or text) not in self._warnings:
            self._warnings.add(like or text)
            warn(text)

    def _try(self, action: Callable[[], None]) -> None:
        try:
            if not self.has_failed:
                action()
        except OSError:
            self.has_failed = True

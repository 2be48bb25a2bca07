"""Counts with an engine that can only trace, as the trace is being recorded."""

from brstack.engines.common.counter import CountSink
from brstack.engines.common.own_view import traced_spaces
from brstack.engines.common.request import Request
from brstack.model.events import Event, TraceError
from brstack.model.runs import RunBatch
from brstack.profile.trace_counter import TraceCounter
from brstack.stream.logged import LoggedRuns, expanded
from brstack.symbols.blocks import ProcessImages


class CountingSink:
    """A trace's sink, which gives a count's sink the totals in place of the runs."""

    background = None

    def __init__(self, request: Request, machine: str, release: str, sink: CountSink) -> None:
        images = ProcessImages(traced_spaces(request, release), machine)
        self._counter, self._sink = TraceCounter(images, sink.write_counts), sink

    def write(self, event: Event) -> None:
        self._counter.add(event)
        if not isinstance(event, RunBatch):
            self._sink.write(event)

    def write_logged(self, runs: LoggedRuns) -> None:
        self.write(expanded(runs))

    def end_round(self) -> None:
        self._sink.end_round()

    def finish(self) -> None:
        self._counter.finish()
        if self._counter.error:
            self._sink.write(TraceError(0, 0, 0, 0, self._counter.error))

"""Counts with an engine that can only trace, as the trace is being recorded."""

from brstack.engines.common.counter import CountSink
from brstack.engines.common.request import Request
from brstack.keeping.own_view import OwnView
from brstack.model.events import Event, Mapping, TraceError
from brstack.model.runs import RunBatch
from brstack.profile.trace_counter import TraceCounter
from brstack.stream.logged import LoggedRuns, expanded
from brstack.symbols.blocks import ProcessImages
from brstack.symbols.spaces import AddressSpaces


class CountingSink:
    """A trace's sink, which gives a count's sink the totals in place of the runs."""

    background = None

    def __init__(self, request: Request, machine: str, release: str, sink: CountSink) -> None:
        images = ProcessImages(AddressSpaces({}, release=release), machine)
        self._counter, self._sink = TraceCounter(images, sink.write_counts), sink
        self._view = None if request.kernel else OwnView(not request.pids)

    def write(self, event: Event) -> None:
        seen = self._view.reachable(event) if self._view and isinstance(event, Mapping) else event
        self._counter.add(seen)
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

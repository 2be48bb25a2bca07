"""Runs one trace in this process, which it takes over: its signals, children and streams."""

import re
from typing import NamedTuple, cast

from brstack.api.record_job import describe, fill, validate
from brstack.engines.choose import Tracer, choose
from brstack.engines.common.request import Notify, Request, Sink
from brstack.formats.detect import DEFAULT_TRACE
from brstack.formats.trace.index import Killed
from brstack.formats.trace.writer import TraceWriter
from brstack.keeping.keeper import Keeper
from brstack.keeping.sink import KeepingSink
from brstack.model.description import Description
from brstack.model.errors import UsageError, warn
from brstack.model.events import Event
from brstack.stream.logged import LoggedRuns, expanded

_LEAST_KEPT = 1024


class TraceJob(NamedTuple):
    """One use of `trace`: the engine's request, and what to keep of the result."""

    request: Request
    output: str = DEFAULT_TRACE
    engine: str = "auto"
    function: str | None = None
    last: int | str | None = None
    command_line: tuple[str, ...] = ()
    cache: str = ""


class TraceResult(NamedTuple):
    """What `trace` did, and where the trace is.

    `status` is the command's, as a shell reports it. `branches` counts those in the file.
    `killed` has the processes that crashed, and the command if another signal killed it.
    """

    status: int
    path: str
    branches: int
    size: int
    engine: str
    killed: tuple[Killed, ...] = ()


class _Inside:
    """A sink that passes on only what runs inside one function."""

    def __init__(
        self, function: str, request: Request, description: Description, sink: Sink
    ) -> None:
        from brstack.engines.common.own_view import traced_spaces
        from brstack.execution.inside import InsideFunction
        from brstack.symbols.blocks import ProcessImages

        spaces = traced_spaces(request, description.os_release)
        self.filter = InsideFunction(function, ProcessImages(spaces, description.arch))
        self._sink, self.background = sink, sink.background

    def write(self, event: Event) -> None:
        for kept in self.filter.apply(event):
            self._sink.write(kept)

    def write_logged(self, runs: LoggedRuns) -> None:
        self.write(expanded(runs))

    def end_round(self) -> None:
        self._sink.end_round()


def run_trace(job: TraceJob, notify: Notify) -> TraceResult:
    request = job.request._replace(complete=True)
    validate(request)
    last = None if job.last is None else _size(str(job.last))
    engine = cast(Tracer, choose(request, job.engine, notify))
    description = describe(engine, request, job.command_line)
    description = description._replace(is_partial=bool(job.function or last))
    keeper = Keeper(request, True, job.cache, notify)
    writer = TraceWriter(job.output, description, last, keeper.saved_names)
    inside = _Inside(job.function, request, description, writer) if job.function else None
    sink = KeepingSink(keeper, inside or writer)
    status = fill(writer, job.output, lambda: engine.trace(request, sink, notify))
    keeper.finish()
    if inside and not inside.filter.was_reached:
        warn(f"no function named {job.function!r} ran: check the name, and that it is not inlined")
    elif not writer.failure and not writer.branches and not inside:
        warn("the trace has no branches: the program did not run while it was traced")
    killed = tuple(writer.index.crashes)
    return TraceResult(status, job.output, writer.branches, writer.size, engine.NAME, killed)


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}) ?([KMG]?)(?:I?B)?", text.strip().upper())
    size = int(match[1]) << 10 * " KMG".index(match[2] or " ") if match else 0
    if size < _LEAST_KEPT:
        raise UsageError(f"cannot keep the last {text!r}: give a size of 1K or more, such as 64M")
    return size

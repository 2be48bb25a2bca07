"""Runs one trace in this process, which it takes over: its signals, children and streams."""

import re
from typing import NamedTuple, cast

from brstack.api.recorder import describe, fill, validate
from brstack.engines.choose import Tracer, choose
from brstack.engines.request import Notify, Request
from brstack.formats.trace.writer import TraceWriter
from brstack.model.errors import UsageError, warn

DEFAULT_TRACE = "brstack.trace"
_LEAST_KEPT = 1024


class TraceJob(NamedTuple):
    request: Request
    output: str = DEFAULT_TRACE
    engine: str = "auto"
    function: str | None = None
    last: int | str | None = None
    command_line: tuple[str, ...] = ()


class TraceResult(NamedTuple):
    """`status` is the command's, as a shell reports it. `branches` counts those in the file."""

    status: int
    path: str
    branches: int
    size: int
    engine: str


def run_trace(job: TraceJob, notify: Notify) -> TraceResult:
    request = job.request._replace(complete=True)
    validate(request)
    last = None if job.last is None else _size(str(job.last))
    engine = cast(Tracer, choose(request, job.engine, notify))
    writer = TraceWriter(job.output, describe(engine, request, job.command_line), last)
    status = fill(writer, job.output, lambda: engine.trace(request, writer, notify))
    if not writer.failure and not writer.branches:
        warn("the trace has no branches: the program did not run while it was traced")
    return TraceResult(status, job.output, writer.branches, writer.size, engine.NAME)


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}) ?([KMG]?)(?:I?B)?", text.strip().upper())
    size = int(match[1]) << 10 * " KMG".index(match[2] or " ") if match else 0
    if size < _LEAST_KEPT:
        raise UsageError(f"cannot keep the last {text!r}: give a size of 1K or more, such as 64M")
    return size

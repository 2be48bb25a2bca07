"""Runs one count in this process, which it takes over: its signals, children and streams."""

import os
from typing import TYPE_CHECKING, NamedTuple, cast

from brstack.engines.choose import Emulator, Tracer, choose
from brstack.engines.common.counter import Counter
from brstack.engines.common.request import Notify, Request
from brstack.model.branch import CALLS, type_number
from brstack.model.counts import BRANCHES, EDGE_WORDS, RANGE_WORDS, Alias, Counts
from brstack.model.errors import UsageError, warn
from brstack.model.events import Event, Exit, Fork, Lost, TraceError
from brstack.util.rows import Rows

if TYPE_CHECKING:
    from brstack.api.count_file import CountFile


class CountJob(NamedTuple):
    """One use of `count`: the engine's request, and where to write the profile, if anywhere."""

    request: Request
    output: str | None = None
    engine: str = "auto"
    cache: str = ""


class CountResult(NamedTuple):
    """What a command executed, in user space unless it ran on a guest's kernel.

    `branches` are the jumps, calls and returns, whether taken or not. If `is_short`, part of the
    command ran unrecorded. `status` is the command's, as a shell reports it.
    """

    instructions: int
    branches: int
    taken_branches: int
    calls: int
    is_short: bool
    status: int
    engine: str
    path: str | None


class _Totals:
    """The sink of a count. It passes everything on to the file, if there is to be one."""

    background = None

    def __init__(self, file: "CountFile | None") -> None:
        self.instructions = self.branches = self.taken_branches = self.calls = 0
        self.why_short = ""
        self.running: set[int] = set()
        self._file = file

    def write(self, event: Event) -> None:
        if isinstance(event, Lost):
            self.why_short = self.why_short or "part of the program ran unrecorded"
        elif isinstance(event, TraceError):
            self.why_short = self.why_short or event.message
        elif isinstance(event, Fork) and event.tid == event.pid:
            self.running.add(event.pid)
        elif isinstance(event, Exit):
            self.running.discard(event.tid)
        if self._file:
            self._file.write(event)

    def write_counts(self, counts: Counts) -> None:
        ranges = Rows(RANGE_WORDS, bytearray().join((counts.ranges, counts.pieces)))
        executed = ranges["instructions", "branch_instructions"].scaled(ranges["count"])
        self.instructions += executed.total("instructions")
        self.branches += executed.total("branch_instructions")
        edges = Rows(EDGE_WORDS, bytearray(counts.edges))
        for flags, count in edges.totals_by("flags", "count").items():
            self.taken_branches += count * (type_number(flags) in BRANCHES)
            self.calls += count * (type_number(flags) in CALLS)
        if self._file:
            self._file.write_counts(counts)

    def write_alias(self, alias: Alias) -> None:
        if self._file:
            self._file.write_alias(alias)

    def end_round(self) -> None:
        if self._file:
            self._file.end_round()


def run_count(job: CountJob, notify: Notify) -> CountResult:
    request = job.request._replace(complete=True)
    _validate(request)
    engine, file = choose(request, job.engine, notify), None
    machine, release = os.uname().machine, os.uname().release
    if engine.NAME == "emulator":
        machine, release = cast(Emulator, engine).system(request)
    if job.output is not None:
        from brstack.api.count_file import CountFile

        file = CountFile(job.output, request, release, job.cache, notify)
    totals = _Totals(file)
    if isinstance(engine, Counter):
        status = engine.count(request, totals, notify)
    else:
        from brstack.api.count_trace import CountingSink

        sink = CountingSink(request, machine, release, totals)
        status = cast(Tracer, engine).trace(request, sink, notify)
        sink.finish()
    why_short = totals.why_short
    if totals.running and not request.pids:
        why_short = why_short or f"process {min(totals.running)} outlived the command"
    if is_short := bool(why_short):
        warn(f"the counts are short: {why_short}")
    if file:
        file.finish(is_short)
    numbers = totals.instructions, totals.branches, totals.taken_branches, totals.calls
    return CountResult(*numbers, is_short, status, engine.NAME, job.output)


def _validate(request: Request) -> None:
    if not (request.command or request.pids):
        raise UsageError("nothing to count: give a command after `--`, or -p PID")
    if request.duration is not None and not request.pids:
        raise UsageError("--duration is for -p: a command is counted to its end")
    if request.duration is not None and not 0 < request.duration < 2**60:
        raise UsageError(f"the duration must be more than 0 seconds, not {request.duration}")
    if request.fixed_addresses and request.pids:
        raise UsageError("--fixed-addresses is for a command: a running process has its addresses")
    if request.fixed_addresses and request.kernel:
        raise UsageError("a guest's kernel chooses its addresses: give --append norandmaps")

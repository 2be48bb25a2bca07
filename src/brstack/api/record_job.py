"""Runs one recording in this process, which it takes over: its signals, children and streams."""

import os
import signal
from collections.abc import Callable
from typing import NamedTuple, Protocol, cast

from brstack.engines.choose import Emulator, Engine, choose
from brstack.engines.common.request import DEFAULT_DEPTH, Notify, Request
from brstack.formats.background import Background
from brstack.formats.perf_data.rotation import RotatingWriter, SwitchRule
from brstack.formats.perf_data.writer import Writer
from brstack.keeping.keeper import Keeper
from brstack.keeping.sink import KeepingSink
from brstack.model.description import Accuracy, Description
from brstack.model.errors import BrstackError, UsageError, warn
from brstack.stream.accuracy import AccuracyMeter

_MOST_WAITING_BYTES = 64 << 20


class Job(NamedTuple):
    """One use of `record`: the engine's request, and where and how to store the result.

    `cache` is the folder of the build-id cache that is to keep the binaries, if any is.
    """

    request: Request
    output: str = "perf.data"
    engine: str = "auto"
    build_ids: bool = True
    switch_output: str | None = None
    switch_max_files: int | None = None
    command_line: tuple[str, ...] = ()
    cache: str = ""


class RecordResult(NamedTuple):
    """What `record` did, and where the recording is.

    `status` is the command's, as a shell reports it. `paths` has several only when switching.

    `accuracy` is that of the last file.
    """

    status: int
    paths: tuple[str, ...]
    samples: int
    size: int
    engine: str
    accuracy: Accuracy

    @property
    def path(self) -> str:
        return self.paths[-1]


class _Writer(Protocol):
    @property
    def failure(self) -> OSError | None: ...

    def close(self) -> None: ...

    def abandon(self) -> None: ...


def run_job(job: Job, notify: Notify) -> RecordResult:
    request = job.request
    validate(request)
    if job.switch_max_files is not None and not job.switch_output:
        raise UsageError("--switch-max-files needs --switch-output")
    engine = choose(request, job.engine, notify)
    meter = AccuracyMeter(_coverage(request, engine))
    keeper = Keeper(request, job.build_ids, job.cache, notify)
    writer = _open_writer(job, describe(engine, request, job.command_line), meter, keeper, notify)
    sink = KeepingSink(keeper, writer)
    status = fill(writer, job.output, lambda: engine.record(request, sink, notify))
    keeper.finish()
    accuracy = meter.accuracy()
    if not writer.failure and not writer.samples:
        warn(f"the recording has no samples: {_why_empty(request)}")
    elif accuracy.is_noisy and not request.period:
        warn(
            f"the sampling error is about {accuracy.error:.0%}; "
            "record for longer, raise -F, or use -c N"
        )
    paths = tuple(writer.paths) if isinstance(writer, RotatingWriter) else (job.output,)
    return RecordResult(status, paths, writer.samples, writer.size, engine.NAME, accuracy)


def describe(engine: Engine, request: Request, command_line: tuple[str, ...]) -> Description:
    event = engine.describe(request)._replace(is_monotonic=not request.complete)
    description = Description((event,), engine.NAME, command_line)
    if engine.NAME != "emulator":
        return description
    machine, release = cast(Emulator, engine).system(request)
    return description._replace(arch=machine, os_release=release)


def fill(writer: _Writer, output: str, record: Callable[[], int]) -> int:
    """Records, and leaves the file finished, or untouched if the command did not start."""
    if output == "-":
        os.dup2(2, 1)  # as in perf, the command's output must not end up in the recording
    try:
        status = record()
    except BrstackError:
        writer.abandon()
        raise
    finally:
        writer.close()
    if writer.failure:
        warn(f"the recording stopped early: {output}: {writer.failure.strerror}")
    return status


def validate(request: Request) -> None:
    if not (request.command or request.is_attached):
        raise UsageError("nothing to record: give a command after `--`, or -p PID")
    if request.period is not None and request.frequency is not None:
        raise UsageError("give a period (-c) or a frequency (-F), not both")
    for name in "period", "frequency", "depth", "duration":
        value = getattr(request, name)
        if value is not None and not 0 < value < 2**60:
            raise UsageError(f"the {name} must be more than 0 and less than 2^60, not {value}")


def _coverage(request: Request, engine: Engine) -> float:
    """The share of the branches that are sure to be in a sample. Hardware counts other events."""
    if not request.period or engine.NAME == "hardware":
        return 0
    return (request.depth or DEFAULT_DEPTH) / request.period


def _open_writer(
    job: Job, description: Description, meter: AccuracyMeter, keeper: Keeper, notify: Notify
) -> Writer | RotatingWriter:
    background = Background(_MOST_WAITING_BYTES)
    if not job.switch_output:
        return Writer(
            job.output,
            description,
            build_ids=job.build_ids,
            background=background,
            meter=meter,
            ending=keeper.saved_names,
        )
    rule = SwitchRule.parse(job.switch_output)
    writer = RotatingWriter(
        job.output,
        description,
        rule,
        max_files=job.switch_max_files,
        build_ids=job.build_ids,
        background=background,
        meter=meter,
        ending=keeper.saved_names,
        on_finished=lambda path: notify(f"finished {path}"),
    )
    if rule.signal:
        signal.signal(signal.SIGUSR2, lambda number, frame: writer.switch())
    return writer


def _why_empty(request: Request) -> str:
    if request.period:
        return f"no recorded thread counted up to {request.period}; lower -c"
    return "the program ran too little, or not at all, while it was recorded; raise -F, or use -c N"

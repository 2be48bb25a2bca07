"""The exports that take a complete trace. Each imports its writer only when it is called."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

from brstack.formats.whole_file import whole_file
from brstack.model.errors import BrstackError, UsageError

if TYPE_CHECKING:
    from brstack.api.open_trace import Trace


class TraceOptions(NamedTuple):
    """`within` is a range of each thread's instructions. None is an option's default."""

    within: range | None = None
    layers: str | None = None
    max_events: int | None = None
    axis: Literal["time", "instructions"] | None = None
    period: int | None = None
    depth: int | None = None


class Written(NamedTuple):
    """What was written, such as 31 events."""

    number: int
    unit: str


def _ctf(trace: "Trace", output: str, tid: int | None, options: TraceOptions) -> Written:
    from brstack.execution.replay import EVERYTHING, Choice
    from brstack.outputs.traces.ctf import MOST_EVENTS, write_ctf

    wanted = _layer_test("0-" if options.layers is None else options.layers)
    within = EVERYTHING if options.within is None else options.within
    execution = trace.execution(Choice(trace.name, tid), within)
    with whole_file(output) as file:
        events = write_ctf(execution, file.write, wanted, options.max_events or MOST_EVENTS)
    return Written(events, "events")


def _perfetto(trace: "Trace", output: str, tid: int | None, options: TraceOptions) -> Written:
    from brstack.execution.replay import EVERYTHING, Choice
    from brstack.outputs.traces.perfetto import MOST_SLICES, Timeline

    within = EVERYTHING if options.within is None else options.within
    execution = trace.execution(Choice(trace.name, tid, takes_all=True), within)
    with whole_file(output) as file:
        timeline = Timeline(execution, file.write, options.axis)
        timeline.write_all(options.max_events or MOST_SLICES)
    axis = "time" if timeline.axis == "time" else "instructions (1 ns is one instruction)"
    return Written(timeline.slices, f"calls, on an axis of {axis}")


def _perf(trace: "Trace", output: str, tid: int | None, options: TraceOptions) -> Written:
    from brstack.execution.replay import Choice
    from brstack.outputs.traces.samples import write_samples

    choice = Choice(trace.name, tid, takes_all=True)
    samples = write_samples(
        trace.events(), trace.description, output, choice, options.period, options.depth
    )
    return Written(samples, "samples")


def _intel_pt(trace: "Trace", output: str, tid: int | None, options: TraceOptions) -> Written:
    from brstack.execution.replay import Choice
    from brstack.outputs.traces.bundle import write_bundle

    if trace.description.arch != "x86_64":
        raise BrstackError(f"Intel PT is for x86-64, and this trace is of {trace.description.arch}")
    size = write_bundle(trace.execution(Choice(trace.name, tid, takes_all=True)), output)
    return Written(size, "bytes of Intel PT")


class _Format(NamedTuple):
    write: Callable[["Trace", str, int | None, TraceOptions], Written]
    options: tuple[str, ...]


TRACE_FORMATS = {
    "ctf": _Format(_ctf, ("within", "layers", "max_events")),
    "perfetto": _Format(_perfetto, ("within", "axis", "max_events")),
    "perf": _Format(_perf, ("period", "depth")),
    "intel-pt": _Format(_intel_pt, ()),
}


def check_options(format: str, options: TraceOptions) -> None:
    taken = TRACE_FORMATS[format].options if format in TRACE_FORMATS else ()
    for name, value in options._asdict().items():
        option = {"within": "range", "period": "count"}.get(name, name.replace("_", "-"))
        if value is not None and name not in taken:
            raise UsageError(f"export {format} takes no --{option}")
        if isinstance(value, int) and not 0 < value < 2**60:
            raise UsageError(f"--{option} must be more than 0 and less than 2^60, not {value}")
    if options.axis not in (None, "time", "instructions"):
        raise UsageError(f"the axis is time or instructions, not {options.axis!r}")


def _layer_test(text: str) -> Callable[[int], bool]:
    found = [re.fullmatch(r" *(\d{1,9})(-(\d{0,9}))? *", word) for word in str(text).split(",")]
    spans = [
        range(int(each[1]), int((each[3] or 10**9) if each[2] else each[1]) + 1)
        for each in filter(None, found)
    ]
    if len(spans) < len(found) or not all(spans):
        raise UsageError(f"{text!r} is not a list of layers, such as `1`, `0,2` or `1-`")
    return lambda number: any(number in span for span in spans)

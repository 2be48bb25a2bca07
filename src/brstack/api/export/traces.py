"""The exports that take a complete trace. Each imports its writer only when it is called."""

import re
from collections.abc import Callable

from brstack.api.export.request import ExportRequest, ExportResult
from brstack.api.open_trace import Trace
from brstack.execution.replay import EVERYTHING, ThreadChoice
from brstack.formats.whole_file import whole_file
from brstack.model.errors import BrstackError, UsageError


def export_ctf(request: ExportRequest) -> ExportResult:
    from brstack.outputs.traces.ctf import MOST_EVENTS, write_ctf

    options = request.options
    wanted = _layer_test("0-" if options.layers is None else options.layers)
    within = EVERYTHING if options.within is None else options.within
    with Trace(request.only_input, request.symbols) as trace, whole_file(request.output) as file:
        execution = trace.execution(ThreadChoice(trace.name, request.tid), within)
        events = write_ctf(execution, file.write, wanted, options.max_events or MOST_EVENTS)
    return ExportResult(events, "events")


def export_perfetto(request: ExportRequest) -> ExportResult:
    from brstack.outputs.traces.perfetto import MOST_SLICES, Timeline

    options = request.options
    within = EVERYTHING if options.within is None else options.within
    with Trace(request.only_input, request.symbols) as trace, whole_file(request.output) as file:
        execution = trace.execution(ThreadChoice(trace.name, request.tid, takes_all=True), within)
        timeline = Timeline(execution, file.write, options.axis)
        timeline.write_all(options.max_events or MOST_SLICES)
    axis = "time" if timeline.axis == "time" else "instructions (1 ns is one instruction)"
    return ExportResult(timeline.slices, f"calls, on an axis of {axis}")


def export_perf(request: ExportRequest) -> ExportResult:
    from brstack.outputs.traces.samples import write_samples

    sampling = request.options.period, request.options.depth
    with Trace(request.only_input, request.symbols) as trace:
        choice = ThreadChoice(trace.name, request.tid, takes_all=True)
        count = write_samples(trace.events(), trace.description, request.output, choice, *sampling)
    return ExportResult(count, "samples")


def export_intel_pt(request: ExportRequest) -> ExportResult:
    from brstack.outputs.traces.bundle import write_bundle

    with Trace(request.only_input, request.symbols) as trace:
        if (arch := trace.description.arch) != "x86_64":
            raise BrstackError(f"Intel PT is for x86-64, and this trace is of {arch}")
        execution = trace.execution(ThreadChoice(trace.name, request.tid, takes_all=True))
        return ExportResult(write_bundle(execution, request.output), "bytes of Intel PT")


def _layer_test(text: str) -> Callable[[int], bool]:
    found = [re.fullmatch(r" *(\d{1,9})(-(\d{0,9}))? *", word) for word in str(text).split(",")]
    spans = [
        range(int(each[1]), int((each[3] or 10**9) if each[2] else each[1]) + 1)
        for each in filter(None, found)
    ]
    if len(spans) < len(found) or not all(spans):
        raise UsageError(f"{text!r} is not a list of layers, such as `1`, `0,2` or `1-`")
    return lambda number: any(number in span for span in spans)

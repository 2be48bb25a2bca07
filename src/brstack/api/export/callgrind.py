"""`export callgrind`: the exact cost of each instruction and each call, from a trace."""

import os
from functools import partial

from brstack.api.export.request import ExportRequest, ExportResult
from brstack.api.open_trace import Trace
from brstack.execution.costs.summing import sum_costs
from brstack.execution.replay import ThreadChoice
from brstack.formats.trace.reader import TraceReader
from brstack.formats.whole_file import whole_file
from brstack.model.errors import UsageError
from brstack.outputs.traces.callgrind import CallgrindWriter
from brstack.profile.merged_file import is_profile_file


def export_callgrind(request: ExportRequest) -> ExportResult:
    path = request.only_input
    if is_profile_file(path):
        raise UsageError(
            f"{path} has only counts, which cannot say what each call cost: "
            "record a trace with `brstack trace -- COMMAND`"
        )
    reopen = partial(Trace, path, request.symbols)
    with reopen() as trace:
        choice = ThreadChoice(trace.name, request.tid, takes_all=True)
        spaces = trace.address_spaces()
        can_share = isinstance(trace.reader, TraceReader) and path != "-" and os.path.isfile(path)
        costs = sum_costs(trace, spaces, choice, reopen if can_share else None)
        writer = CallgrindWriter(costs, spaces.images)
        with whole_file(request.output, sync=False) as file:
            writer.write(file.write, trace.description)
    return ExportResult(writer.instructions, "instructions' costs")

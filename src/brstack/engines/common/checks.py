"""Refuses the requests that neither the software engine nor the emulator can honour."""

from brstack.engines.common.request import Request
from brstack.formats.perf_data.encode import check_depth
from brstack.model.errors import UnsupportedError
from brstack.model.filters import BranchFilter

_EVENTS = {("branches", ""), ("branches", "u")}

_F = BranchFilter
_NEEDS_HARDWARE = _F.HV | _F.IN_TX | _F.NO_TX | _F.ABORT_TX | _F.HW_INDEX | _F.COUNTER


def check_without_hardware(request: Request, engine: str) -> None:
    if words := (request.branch_filter & _NEEDS_HARDWARE).words:
        raise UnsupportedError(
            f"only branch hardware can honour `{words}`; drop it from the filter"
        )
    if request.all_cpus:
        raise UnsupportedError("only branch hardware can record every CPU; use -p PID or a command")
    if request.event and request.event.partition(":")[::2] not in _EVENTS:
        raise UnsupportedError(
            f"the {engine} engine counts taken branches, not `{request.event}`; drop -e"
        )
    check_depth(request.depth or 0, request.call_graph)

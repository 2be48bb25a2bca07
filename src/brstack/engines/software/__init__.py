"""Records on any x86-64 machine, by running a program from logging copies of its own code."""

import os
import re
from typing import TYPE_CHECKING

from brstack.engines.common.checks import check_without_hardware
from brstack.engines.common.request import Notify, Request, Sink
from brstack.engines.software.tracing import permission
from brstack.model.description import SampledEvent
from brstack.model.errors import UnsupportedError
from brstack.model.filters import BranchFilter

if TYPE_CHECKING:
    from brstack.engines.common.counter import CountSink

NAME = "software"
DEFAULT_FREQUENCY = 28
HIGHEST_FREQUENCY = 1000
_OLDEST_KERNEL = (5, 13)

_F = BranchFilter


def check(request: Request) -> None:
    """Raises an error that gives the cause and the remedy, if the request cannot be honoured."""
    _check_machine()
    if _F.K in request.branch_filter:
        raise UnsupportedError(
            "`k` needs a kernel to observe, and the software engine sees only user code; "
            "drop `k`, give --kernel IMAGE, or record on a machine with branch hardware"
        )
    check_without_hardware(request, NAME)
    if (request.frequency or 0) > HIGHEST_FREQUENCY:
        raise UnsupportedError(
            f"the software engine starts at most {HIGHEST_FREQUENCY} bursts a second; "
            "lower -F, or use -c N"
        )
    if request.call_graph:
        from brstack.unwinding import call_frames

        call_frames.library()
    if refusal := permission.yama_refusal(is_child=not request.pids):
        raise UnsupportedError(refusal)


def describe(request: Request) -> SampledEvent:
    frequency = None if request.period else request.frequency or DEFAULT_FREQUENCY
    branch_filter = request.branch_filter | _F.U | _F.SAVE_TYPE
    event = SampledEvent(branch_filter=branch_filter, period=request.period, frequency=frequency)
    return event._replace(fields=request.fields)


def record(request: Request, sink: Sink, notify: Notify) -> int:
    """Returns the command's status. Call it at most once in a process, and exit soon after."""
    from brstack.engines.software import session

    return session.record(request, sink)


trace = record


def count(request: Request, sink: "CountSink", notify: Notify) -> int:
    """As `record`, with counters in place of a log."""
    from brstack.engines.software import session

    return session.count(request, sink)


def _check_machine() -> None:
    system = os.uname()
    if system.machine != "x86_64":
        raise UnsupportedError(f"the software engine runs on x86-64, and this is {system.machine}")
    if tuple(map(int, re.findall(r"\d+", system.release)[:2])) < _OLDEST_KERNEL:
        raise UnsupportedError(
            f"the software engine needs Linux 5.13, and this is {system.release}"
        )
    from brstack.engines.software.x86_64.host import check_processor

    check_processor()

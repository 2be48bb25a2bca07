"""Records with the processor's own branch buffer (LBR, BRBE or BHRB), through perf_event_open.

The rest of the package is imported late, so that `--engine auto` passes by quickly.
"""

from functools import cache
from typing import TYPE_CHECKING

from brstack.engines.common.request import Notify, Request, Sink
from brstack.engines.hardware import host
from brstack.model.description import SampledEvent
from brstack.model.errors import warn

if TYPE_CHECKING:
    from brstack.engines.hardware.plan import Plan

NAME = "hardware"


def check(request: Request) -> None:
    plan_for(request)


def describe(request: Request) -> SampledEvent:
    return plan_for(request).description


def record(request: Request, sink: Sink, notify: Notify) -> int:
    from brstack.engines.hardware.session import run

    plan = plan_for(request)
    for fallback in plan.fallbacks:
        warn(fallback)
    return run(request, plan, sink)


@cache
def plan_for(request: Request) -> "Plan":
    """How this machine would record the request. Raises UnsupportedError if it cannot."""
    this_host = host.discover()

    from brstack.engines.hardware.kernel import probe
    from brstack.engines.hardware.plan import negotiate

    return negotiate(request, this_host, probe)

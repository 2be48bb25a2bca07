"""Records under QEMU: a program for another processor, or a program together with a kernel."""

import math

from brstack.engines.common.checks import check_without_hardware
from brstack.engines.common.request import Notify, Request, Sink
from brstack.engines.emulator.program import find_program
from brstack.model.description import SampledEvent
from brstack.model.errors import UnsupportedError, UsageError
from brstack.model.filters import LEVELS, BranchFilter

NAME = "emulator"
DEFAULT_FREQUENCY = 4000
# What a second means to -F: roughly the taken branches that QEMU emulates in one.
_BRANCHES_A_SECOND = 40_000_000

_F = BranchFilter


def check(request: Request) -> None:
    """Raises an error that gives the cause and the remedy, if the request cannot be honoured."""
    if request.pids:
        raise UnsupportedError("the emulator engine cannot record a running process; drop -p")
    if request.call_graph:
        raise UnsupportedError(
            "the emulator engine cannot read a thread's registers, so it cannot unwind its stack; "
            "drop -g, or use `brstack trace`, whose calls give the stacks"
        )
    check_without_hardware(request, NAME)
    if not request.kernel:
        if _F.K in request.branch_filter:
            raise UnsupportedError("`k` needs a kernel to observe; give --kernel IMAGE, or drop it")
        if request.copies or request.kernel_arguments:
            raise UsageError("--copy and --append are for a guest, and so need --kernel IMAGE")
    program = find_program(request.command, request.sysroot)
    if request.kernel:
        from brstack.engines.emulator.guest.boards import board_for

        board_for(request.kernel, program).find_qemu()
    else:
        from brstack.engines.emulator.qemu import user_qemu

        user_qemu(program.target.machine)


def describe(request: Request) -> SampledEvent:
    levels = request.branch_filter & LEVELS or (_F.U | _F.K if request.kernel else _F.U)
    name = "branches" if levels == _F.U | _F.K else f"branches:{levels.words}"
    return SampledEvent(name, request.branch_filter | levels | _F.SAVE_TYPE, _period(request))


def system(request: Request) -> tuple[str, str]:
    """The recorded processor, and the guest's kernel release if there is a guest."""
    machine = find_program(request.command, request.sysroot).target.machine
    if not request.kernel:
        return machine, ""
    from brstack.engines.emulator.guest.boards import kernel_release

    return machine, kernel_release(request.kernel)


def record(request: Request, sink: Sink, notify: Notify) -> int:
    """Returns the command's status. Call it at most once in a process, and exit soon after."""
    if not request.period and not request.complete:
        notify(f"an emulator has no real time, so it samples every {_period(request):,} branches")
    program = find_program(request.command, request.sysroot)
    if request.kernel:
        from brstack.engines.emulator.guest import session

        return session.record(request, program, sink)
    from brstack.engines.emulator import user

    return user.record(request, program, sink, notify)


trace = record


def _period(request: Request) -> int:
    """For a frequency this is a prime, so that samples do not keep step with a loop."""
    if request.period:
        return request.period
    period = max(_BRANCHES_A_SECOND // (request.frequency or DEFAULT_FREQUENCY), 2)
    while not all(period % divisor for divisor in range(2, math.isqrt(period) + 1)):
        period += 1
    return period

"""Turns a request into events that this kernel accepts, and a filter for what they leave undone.

Drivers differ too much to predict, so each candidate is opened on trial, from the best down.
"""

import errno
import itertools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from brstack.engines.common.request import Request
from brstack.engines.hardware.event import Encoding, Trigger, parse_event
from brstack.engines.hardware.host import BRS_EVENT, Host
from brstack.engines.hardware.kernel import (
    BUILD_ID,
    ENABLE_ON_EXEC,
    EVERY_PROCESS,
    READ_LOST,
    KernelAttr,
)
from brstack.formats.perf_data.abi import AttrFlag, Sample
from brstack.formats.perf_data.attr import Attr
from brstack.model.description import SampledEvent
from brstack.model.errors import UnsupportedError, UsageError
from brstack.model.filters import KINDS, LEVELS, BranchFilter

DEFAULT_FREQUENCY = 4000
# Taken branches between BRS's samples: a prime, and about as often as the default frequency.
DEFAULT_BRS_PERIOD = 100_003

_F = BranchFilter
_NOTHING = _F(0)
# Software can supply these from the entries and the code.
_EXTRAS = _F.NO_FLAGS | _F.NO_CYCLES | _F.PRIV | _F.SAVE_TYPE
# These take hardware. POWER accepts them beside `any`, and ignores them.
_HARDWARE_ONLY = _F.ABORT_TX | _F.IN_TX | _F.NO_TX | _F.STACK | _F.COUNTER
_CALLS = _F.ANY_CALL | _F.CALL | _F.IND_CALL
_POWER_DEPTH = 32
_DENIED = (errno.EACCES, errno.EPERM)

# Takes an event and a thread id; gives the error number of opening it, or 0.
Probe = Callable[[KernelAttr, int], int]


class Plan(NamedTuple):
    """How a request will be recorded here.

    `events` are to be opened, one for each kind of core, and their samples go through
    `software_filter`. `fallbacks` tell the user where that is less than was asked for.
    """

    events: tuple[KernelAttr, ...]
    software_filter: BranchFilter
    description: SampledEvent
    machine: str
    fallbacks: tuple[str, ...] = ()

    @property
    def sees_kernel(self) -> bool:
        levels = self.software_filter & LEVELS
        return not levels or _F.K in levels


def negotiate(request: Request, host: Host, probe: Probe) -> Plan:
    """Finds the best plan, or raises UnsupportedError if part of the request cannot be honoured."""
    trigger = parse_event(request.event or _default_event(host), host.pmus)
    _check_limits(request, host, trigger)
    if host.has_brs:
        request = request._replace(period=request.period or DEFAULT_BRS_PERIOD)
    fallbacks = []
    frequency = None if request.period else request.frequency or DEFAULT_FREQUENCY
    if frequency and frequency > host.highest_frequency:
        frequency = host.highest_frequency
        fallbacks.append(f"sampling at {frequency} Hz, which is kernel.perf_event_max_sample_rate")
    request = request._replace(frequency=frequency)

    names_levels = request.branch_filter & LEVELS or trigger.levels
    events = _first_accepted(request, host, trigger, probe)
    if events in _DENIED and not names_levels:
        request = request._replace(branch_filter=request.branch_filter | _F.U)
        events = _first_accepted(request, host, trigger, probe)
        fallbacks.append(f"recording user code only: kernel.perf_event_paranoid is {host.paranoid}")
    if isinstance(events, int):
        raise UnsupportedError(_explain(events, request, host, trigger, probe))

    wanted = request.branch_filter
    if not wanted & LEVELS:
        wanted |= trigger.levels
    software_filter = wanted & (LEVELS | _EXTRAS) | _F.ANY
    if events[0].attr.branch_sample_type & KINDS & ~wanted:
        kinds = wanted & (KINDS | _F.ABORT_TX)
        software_filter = software_filter & ~_F.ANY | kinds
        fallbacks.append(f"filtering {kinds.words} in software, so stacks will be shorter")
    description = _sampled_event(request, trigger, trigger.encodings[0], wanted)
    return Plan(events, software_filter, description, host.machine, tuple(fallbacks))


def _default_event(host: Host) -> str:
    return BRS_EVENT if host.has_brs else "cycles"


def _check_limits(request: Request, host: Host, trigger: Trigger) -> None:
    """Refuses what the kernel would accept and then not do, or refuse without saying why."""
    wanted = request.branch_filter
    if host.has_brs and request.frequency:
        raise UnsupportedError("AMD Zen 3 samples branches only at a fixed period: give -c, not -F")
    if wanted & LEVELS and _F.K not in wanted and _F.K in trigger.levels:
        raise UsageError(f"{trigger.name} samples the kernel, which the branch filter leaves out")
    levels = wanted & LEVELS or trigger.levels
    beyond_user = _F.K in wanted or (levels and _F.U not in levels)
    for pmu, *_ in trigger.encodings:
        depth = pmu.depth or (_POWER_DEPTH if host.is_power else None)
        if request.depth and depth and request.depth > depth:
            raise UnsupportedError(
                f"this processor keeps only {depth} branches: lower --depth, "
                "or use --engine software"
            )
        if host.is_power and beyond_user and pmu.model.upper().startswith("POWER1"):
            raise UnsupportedError(f"{pmu.model} records only user branches: give u, and not k")
    if host.is_power and wanted & _HARDWARE_ONLY:
        raise UnsupportedError(_lacks(wanted & _HARDWARE_ONLY))
    if host.is_power and trigger.levels and wanted & LEVELS & ~trigger.levels:
        raise UnsupportedError("POWER records branches only at the event's levels: widen -e's")


def _first_accepted(
    request: Request, host: Host, trigger: Trigger, probe: Probe
) -> tuple[KernelAttr, ...] | int:
    """The best events that every kind of core accepts, or else the plainest one's error."""
    tid = EVERY_PROCESS if request.all_cpus else 0
    filters = dict.fromkeys(_hardware_filters(request.branch_filter, host))
    error = 0
    for choice in itertools.product(filters, trigger.precisions, (True, False)):
        events = tuple(
            _event(request, trigger, encoding, *choice) for encoding in trigger.encodings
        )
        error = next(filter(None, (probe(event, tid) for event in events)), 0)
        if not error:
            return events
    return error


def _hardware_filters(wanted: BranchFilter, host: Host) -> Iterator[BranchFilter]:
    """What to ask of the hardware, from everything down to the least that software can work on."""
    if host.is_power and _F.ANY in wanted:
        wanted = wanted & ~KINDS | _F.ANY  # newer drivers refuse any other kind beside it
    kinds = wanted & KINDS
    # POWER applies only one kind, though older drivers accept several. Its ind_call selects
    # indirect branches, which under QEMU are returns and jumps, and not calls.
    if not host.is_power or (len(kinds) == 1 and kinds != _F.IND_CALL):
        yield wanted
        yield wanted & ~_EXTRAS | wanted & _F.SAVE_TYPE
        yield wanted & ~_EXTRAS
    if kinds and not wanted & (_F.ANY | _F.STACK):
        # The narrower the hardware's choice, the more of each stack is left after filtering.
        for wider in (_F.ANY_CALL, _F.ANY) if kinds in _CALLS else (_F.ANY,):
            yield wanted & ~(KINDS | _EXTRAS) | wider | _F.SAVE_TYPE
            yield wanted & ~(KINDS | _EXTRAS) | wider


def _sampled_event(
    request: Request, trigger: Trigger, encoding: Encoding, branch_filter: BranchFilter
) -> SampledEvent:
    rate = request.period, request.frequency
    event = encoding.type, encoding.config
    return SampledEvent(trigger.name, branch_filter, *rate, *event, request.fields)


def _event(
    request: Request,
    trigger: Trigger,
    encoding: Encoding,
    branch_filter: BranchFilter,
    precision: int,
    is_linux_6: bool,
) -> KernelAttr:
    # perf samples in the kernel even under `-j u`, which puts kernel addresses in the file.
    levels = trigger.levels or (_NOTHING if _F.K in branch_filter else branch_filter & LEVELS)
    attr = Attr.of(_sampled_event(request, trigger, encoding, levels))
    flags = attr.flags | AttrFlag.EXCLUDE_GUEST | precision << AttrFlag.PRECISE_SHIFT
    flags |= AttrFlag.USE_CLOCK_ID
    if request.all_cpus:
        flags &= ~AttrFlag.INHERIT
    elif not request.pids:
        flags |= ENABLE_ON_EXEC
    attr = attr._replace(flags=flags, branch_sample_type=int(branch_filter))
    if is_linux_6:
        attr = attr._replace(flags=flags | BUILD_ID, read_format=READ_LOST)
    if request.period:
        # The reader knows a fixed period from the attr, so the ring need not carry it.
        attr = attr._replace(sample_type=attr.sample_type & ~Sample.PERIOD)
    return KernelAttr(attr, encoding.pmu.cpus, encoding.config1, encoding.config2)


def _explain(error: int, request: Request, host: Host, trigger: Trigger, probe: Probe) -> str:
    """The cause of the kernel's refusal, and the remedy."""
    wanted = request.branch_filter
    # Debian's and Ubuntu's kernels add levels above 2, at which CAP_PERFMON counts for nothing.
    capability = "SYS_ADMIN" if host.paranoid > 2 else "PERFMON"
    if error == errno.ENOSYS or (error == errno.EPERM and host.has_seccomp_filter):
        return (
            "perf_event_open is blocked, as a container's seccomp filter does: "
            f"add CAP_{capability} (docker run --cap-add {capability}), or use --engine software"
        )
    if error in _DENIED:
        beyond_user = (wanted | trigger.levels) & (_F.K | _F.HV)
        needed = 0 if request.all_cpus else 1 if beyond_user else 2
        if host.paranoid <= needed:
            return "a security module denies perf_event_open: see the audit log"
        return (
            f"kernel.perf_event_paranoid is {host.paranoid}: run "
            f"`sysctl kernel.perf_event_paranoid={needed}`, or give the user CAP_{capability}"
        )
    plainest = Request(branch_filter=_F.ANY | _F.U, period=1_000_003)
    default = parse_event(_default_event(host), host.pmus)
    if isinstance(_first_accepted(plainest, host, default, probe), int):
        if host.is_guest:
            return (
                "this virtual machine's PMU has no branch buffer: use a bare-metal instance, "
                "or --engine software"
            )
        return (
            "this processor or kernel samples no branch stacks (it takes Intel LBR, AMD Zen 4 and "
            "Linux 6.1, Zen 3 with BRS and CONFIG_PERF_EVENTS_AMD_BRS, Arm BRBE and Linux 6.17, "
            "or POWER8): use --engine software"
        )
    if special := wanted & (_HARDWARE_ONLY | _F.HW_INDEX):
        without = request._replace(branch_filter=wanted & ~special | _F.ANY)
        if not isinstance(_first_accepted(without, host, trigger, probe), int):
            return _lacks(special)
    return (
        f"the kernel refuses {trigger.name} at this rate with the branch filter {wanted.words} "
        f"({os.strerror(error)}): try -e {default.name} -b"
    )


def _lacks(words: BranchFilter) -> str:
    return f"this processor has no {words.words} branch filter: leave it out"

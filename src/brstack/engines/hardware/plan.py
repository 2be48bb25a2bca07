"""Finds what the kernel will accept for a request, and what is left to do in software."""

import errno
import itertools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from brstack.engines.common.request import Request
from brstack.engines.hardware.event import Counter, Trigger, parse_event
from brstack.engines.hardware.host import Host
from brstack.engines.hardware.kernel import (
    BUILD_ID,
    ENABLE_ON_EXEC,
    EVERY_PROCESS,
    READ_LOST,
    KernelAttr,
)
from brstack.formats.perf_data.abi import AttrFlag, Sample
from brstack.formats.perf_data.attr import Attr
from brstack.model.description import BASIC_FIELDS, SampledEvent
from brstack.model.errors import UnsupportedError, UsageError
from brstack.model.filters import KINDS, LEVELS, BranchFilter

DEFAULT_EVENT = "cycles"
DEFAULT_FREQUENCY = 4000

_F = BranchFilter
_NOTHING = _F(0)
# Software can supply these from the entries and the code.
_EXTRAS = _F.NO_FLAGS | _F.NO_CYCLES | _F.PRIV | _F.SAVE_TYPE
# These take hardware. POWER accepts them beside `any`, and ignores them.
_HARDWARE_ONLY = _F.ABORT_TX | _F.IN_TX | _F.NO_TX | _F.STACK | _F.COUNTER
_POWER_DEPTH = 32
_DENIED = (errno.EACCES, errno.EPERM)

# Takes an event and a thread id; gives the error number of opening it, or 0.
Probe = Callable[[KernelAttr, int], int]


class Plan(NamedTuple):
    """`events` has one for each kind of core. Their samples go through `software_filter`."""

    events: tuple[KernelAttr, ...]
    software_filter: BranchFilter
    description: SampledEvent
    machine: str
    compromises: tuple[str, ...] = ()

    @property
    def sees_kernel(self) -> bool:
        levels = self.software_filter & LEVELS
        return not levels or _F.K in levels


def negotiate(request: Request, host: Host, probe: Probe) -> Plan:
    """Raises UnsupportedError unless the whole request can be honoured."""
    trigger = parse_event(request.event or DEFAULT_EVENT, host.pmus)
    _check_limits(request, host, trigger)
    compromises = []
    frequency = None if request.period else request.frequency or DEFAULT_FREQUENCY
    if frequency and frequency > host.highest_frequency:
        frequency = host.highest_frequency
        compromises.append(
            f"sampling at {frequency} Hz, which is kernel.perf_event_max_sample_rate"
        )
    request = request._replace(frequency=frequency)

    names_levels = request.branch_filter & LEVELS or trigger.levels
    events = _first_accepted(request, host, trigger, probe)
    if events in _DENIED and not names_levels:
        request = request._replace(branch_filter=request.branch_filter | _F.U)
        events = _first_accepted(request, host, trigger, probe)
        compromises.append(
            f"recording user code only: kernel.perf_event_paranoid is {host.paranoid}"
        )
    if isinstance(events, int):
        raise UnsupportedError(_explain(events, request, host, trigger, probe))

    wanted = request.branch_filter
    if not wanted & LEVELS:
        wanted |= trigger.levels
    software_filter = wanted & (LEVELS | _EXTRAS) | _F.ANY
    if _F.ANY not in wanted and events[0].attr.branch_sample_type & _F.ANY:
        kinds = wanted & (KINDS | _F.ABORT_TX)
        software_filter = software_filter & ~_F.ANY | kinds
        compromises.append(f"filtering {kinds.words} in software, so stacks will be shorter")
    description = _sampled_event(request, trigger, trigger.counters[0], wanted)
    return Plan(events, software_filter, description, host.machine, tuple(compromises))


def _check_limits(request: Request, host: Host, trigger: Trigger) -> None:
    wanted = request.branch_filter
    if wanted & LEVELS and _F.K not in wanted and _F.K in trigger.levels:
        raise UsageError(f"{trigger.name} samples the kernel, which the branch filter leaves out")
    for pmu, *_ in trigger.counters:
        depth = pmu.depth or (_POWER_DEPTH if host.is_power else None)
        if request.depth and depth and request.depth > depth:
            raise UnsupportedError(
                f"this processor keeps only {depth} branches: lower --depth, "
                "or use --engine software"
            )
        if host.is_power and _F.K in wanted and pmu.model.upper().startswith("POWER1"):
            raise UnsupportedError(f"{pmu.model} records only user branches: leave out k")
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
        events = tuple(_event(request, trigger, counter, *choice) for counter in trigger.counters)
        error = next(filter(None, (probe(event, tid) for event in events)), 0)
        if not error:
            return events
    return error


def _hardware_filters(wanted: BranchFilter, host: Host) -> Iterator[BranchFilter]:
    """What to ask of the hardware, from everything down to the least that software can work on."""
    # POWER accepts several kinds, and then applies only one of them.
    if not host.is_power or _F.ANY in wanted or len(wanted & KINDS) == 1:
        yield wanted
        yield wanted & ~_EXTRAS | wanted & _F.SAVE_TYPE
        yield wanted & ~_EXTRAS
    if wanted & KINDS and not wanted & (_F.ANY | _F.STACK):
        every_kind = wanted & ~(KINDS | _EXTRAS) | _F.ANY
        yield every_kind | _F.SAVE_TYPE
        yield every_kind


def _sampled_event(
    request: Request, trigger: Trigger, counter: Counter, branch_filter: BranchFilter
) -> SampledEvent:
    fields = BASIC_FIELDS | {"cpu"} if request.all_cpus else BASIC_FIELDS
    rate = request.period, request.frequency
    return SampledEvent(trigger.name, branch_filter, *rate, counter.type, counter.config, fields)


def _event(
    request: Request,
    trigger: Trigger,
    counter: Counter,
    branch_filter: BranchFilter,
    precision: int,
    is_linux_6: bool,
) -> KernelAttr:
    # perf samples in the kernel even under `-j u`, which puts kernel addresses in the file.
    levels = trigger.levels or (_NOTHING if _F.K in branch_filter else branch_filter & LEVELS)
    attr = Attr.of(_sampled_event(request, trigger, counter, levels))
    flags = attr.flags | AttrFlag.EXCLUDE_GUEST | precision << AttrFlag.PRECISE_SHIFT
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
    return KernelAttr(attr, counter.pmu.cpus, counter.config1, counter.config2)


def _explain(error: int, request: Request, host: Host, trigger: Trigger, probe: Probe) -> str:
    wanted = request.branch_filter
    if error == errno.ENOSYS or (error == errno.EPERM and host.has_seccomp_filter):
        return (
            "perf_event_open is blocked, as a container's seccomp filter does: "
            "add CAP_PERFMON (docker run --cap-add PERFMON), or use --engine software"
        )
    if error in _DENIED:
        beyond_user = (wanted | trigger.levels) & (_F.K | _F.HV)
        needed = 0 if request.all_cpus else 1 if beyond_user else 2
        if host.paranoid <= needed:
            return "a security module denies perf_event_open: see the audit log"
        return (
            f"kernel.perf_event_paranoid is {host.paranoid}: run "
            f"`sysctl kernel.perf_event_paranoid={needed}`, or give the user CAP_PERFMON"
        )
    plainest = Request(branch_filter=_F.ANY | _F.U, period=1_000_003)
    default = parse_event(DEFAULT_EVENT, host.pmus)
    if isinstance(_first_accepted(plainest, host, default, probe), int):
        if host.is_guest:
            return (
                "this virtual machine's PMU has no branch buffer: use a bare-metal instance, "
                "or --engine software"
            )
        return (
            "this processor or kernel samples no branch stacks (it takes Intel LBR, AMD Zen 4 and "
            "Linux 6.1, Arm BRBE and Linux 6.17, or POWER8): use --engine software"
        )
    if special := wanted & (_HARDWARE_ONLY | _F.HW_INDEX):
        without = request._replace(branch_filter=wanted & ~special | _F.ANY)
        if not isinstance(_first_accepted(without, host, trigger, probe), int):
            return _lacks(special)
    return (
        f"the kernel refuses {trigger.name} at this rate with the branch filter {wanted.words} "
        f"({os.strerror(error)}): try -e {DEFAULT_EVENT} -b"
    )


def _lacks(words: BranchFilter) -> str:
    return f"this processor has no {words.words} branch filter: leave it out"

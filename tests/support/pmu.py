"""Stands in for machines with branch hardware: what they show, and what their drivers accept."""

import errno

from brstack.engines.common.request import Request
from brstack.engines.hardware.host import Host, Pmu
from brstack.engines.hardware.plan import negotiate
from brstack.formats.perf_data.abi import AttrFlag
from brstack.model.filters import BranchFilter

F = BranchFilter


def host(machine="x86_64", depth=32, model="", cpus=(0,), **facts):
    return Host(machine, (Pmu("cpu", "/nonexistent", 4, cpus, depth, model),), **facts)


def accepts_all(event, tid):
    return 0


def refusing(words):
    def probe(event, tid):
        return errno.EOPNOTSUPP if event.attr.branch_sample_type & words else 0

    return probe


amd = refusing(F.STACK | F.ABORT_TX | F.IN_TX | F.NO_TX | F.NO_FLAGS | F.NO_CYCLES | F.COUNTER)


def power_applies(wanted, generation):
    """The one kind that the driver programs, or None if it refuses."""
    supported = F.ANY | F.ANY_CALL | (F.IND_CALL | F.COND if generation >= 10 else 0)
    order = (F.ANY, F.ANY_RET, F.IND_CALL, F.COND, F.CALL, F.ANY_CALL)
    first = next((kind for kind in order if wanted & kind), None)
    return first if first and first & supported else None


def power(generation, is_strict=False):
    """A strict driver, such as Debian 12's, refuses every word but the levels and one kind."""

    def probe(event, tid):
        words = event.attr.branch_sample_type & ~(F.U | F.K | F.HV)
        applied = power_applies(words, generation)
        return 0 if applied and (applied == words or not is_strict) else errno.EOPNOTSUPP

    return probe


def unprivileged(paranoid):
    def probe(event, tid):
        in_kernel = not event.attr.flags & AttrFlag.EXCLUDE_KERNEL
        in_kernel = in_kernel or event.attr.branch_sample_type & (F.K | F.HV)
        return errno.EACCES if paranoid > (0 if tid < 0 else 1 if in_kernel else 2) else 0

    return probe


def plan(words="any", on=None, probe=accepts_all, **fields):
    request = Request(**{"command": ("true",), "branch_filter": F.parse(words), **fields})
    return negotiate(request, on or host(), probe)

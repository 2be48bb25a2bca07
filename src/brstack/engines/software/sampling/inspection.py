"""Catches up, at the start of a burst, with what a process has done since its last."""

from brstack.engines.common import procfs
from brstack.engines.software.backend import machine_code
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.tracing import unsupported
from brstack.engines.software.tracing.identity import has_own_filter, identity_of
from brstack.engines.software.tracing.task import Task, TracedSpace
from brstack.engines.software.tracing.unsupported import Unrecordable

# Whose the thread is, how much code it has, and what it may not do.
_FIELDS = ("Uid", "VmExe", "VmLib", "Seccomp", "Seccomp_filters", machine_code.FEATURES_FIELD)
_SELF = layout.thread_area(0) + layout.THREAD_BASE + Slot.SELF


def inspect(task: Task, space: TracedSpace) -> bool:
    """Returns whether the thread has a seccomp filter of its own."""
    if not _is_intact(space):
        space.has_lost_cache = True
        raise Unrecordable(unsupported.TOOK_OUR_MEMORY)
    status = procfs.status(task.tid, _FIELDS)
    if machine_code.has_shadow_stack(status):
        raise Unrecordable(unsupported.SHADOW_STACK)
    if status != space.status:
        space.identity = identity_of(task.tid)
    space.code.check(task.tid, status != space.status, procfs.stat(task.pid).faults)
    space.status = status
    return has_own_filter(status)


def is_all_ours(pid: int, space: TracedSpace) -> bool:
    """Whether the cache's addresses can be unmapped without taking anything of the program's."""
    span = space.arena.span if space.arena else range(0)
    areas = (area for area in procfs.areas(pid) if area.start < span.stop and span.start < area.end)
    return all(area.path.startswith("/SYSV") for area in areas)


def _is_intact(space: TracedSpace) -> bool:
    view, memory = space.view, space.code.memory
    return view is None or (
        memory.words(view.base + _SELF, 1)[0] == view.base + _SELF - Slot.SELF
        and memory.read(view.base, 16) == view.cache.read(0, 16)
    )

"""Answers a thread that has asked for something from inside the cache."""

from brstack.engines.software.backend import state_translation, syscalls
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.layout import Reason, Slot
from brstack.engines.software.cache.view import CacheView
from brstack.engines.software.tracing import privileges, unsupported
from brstack.engines.software.tracing.doorbell import answer
from brstack.engines.software.tracing.task import Release, Task, TracedSpace
from brstack.engines.software.tracing.tracees import Tracees

_HALF_RING = layout.RING_SIZE // 2
_PLAIN_REMAPPING = syscalls.MAPPING - {syscalls.SHMAT, syscalls.SHMDT}


def serve(task: Task, tracees: Tracees) -> None:
    space, area = task.space, task.area
    if space is None or space.view is None or area is None:
        return
    log, must_drain = task.log, area[Slot.NUDGED]
    if must_drain:
        area[Slot.NUDGED] = False
    if log and must_drain:
        log.drain(_HALF_RING)  # the thread can fill that while we take the rest
    reason = area[Slot.REQUEST]
    if reason and reason != Reason.HELD:
        if log and log.backlog > layout.RING_SIZE - layout.LARGEST_CHUNK:
            log.drain(_HALF_RING)
        _answer(task, space, space.view, area, reason, tracees)
    if log and must_drain and tracees.mode.is_continuous:
        log.flush()


def _answer(
    task: Task, space: TracedSpace, view: CacheView, area: ThreadArea, reason: int, tracees: Tracees
) -> None:
    can_go_on = reason != Reason.INTERRUPTED
    if reason == Reason.EXPIRED:
        can_go_on = tracees.mode.extend(task, space)
    elif reason == Reason.SYSCALL:
        can_go_on = _is_harmless_call(task, space, area)
    elif reason == Reason.UNWIND:
        can_go_on = view.is_ready and not space.is_moving
        if can_go_on and task.log:
            task.log.unwind()
    elif reason >= Reason.MISS:
        can_go_on = _translate(task, space, view, area, reason)
    elif reason == Reason.REPORT:
        can_go_on = tracees.on_reported_call(task, space, state_translation.reported_result(area))
    elif reason == Reason.SIGRETURN and task.log:
        task.log.return_from_handler()
    if can_go_on:
        answer(area.mailbox)
    elif space.release is Release.NO or reason == Reason.INTERRUPTED:
        area[Slot.REQUEST] = Reason.HELD
        task.passing = reason == Reason.SYSCALL
        task.interrupt()
    else:
        area[Slot.STOP] = True
        answer(area.mailbox)


def _translate(
    task: Task, space: TracedSpace, view: CacheView, area: ThreadArea, reason: int
) -> bool:
    if not view.is_ready or space.is_moving:
        return False
    pc = area[Slot.PC]
    try:
        if reason == Reason.STALE:
            space.code.forget_stale(pc)
        entry = space.code.translate(task.tid, pc, reason != Reason.MISS)
    except OSError:
        return False
    if entry and reason == Reason.MISS:
        area[Slot.BLOCK], area[Slot.RESUME] = view.base + entry, view.routine("to_block")
    return bool(entry)


def _is_harmless_call(task: Task, space: TracedSpace, area: ThreadArea) -> bool:
    """Most changes of mappings touch no code, and the thread need not be stopped for them."""
    number, arguments = state_translation.waiting_call(area)
    if number in syscalls.EXECUTING:
        return not privileges.are_lost_by_call(task.tid, number, arguments, space.code.memory)
    if number not in _PLAIN_REMAPPING:
        return False
    if number == syscalls.MREMAP and arguments[3] & syscalls.MREMAP_FIXED:
        return False
    space.note_call(number, arguments)
    return not any(
        space.touches_cache(changed) or space.code.forget(changed.start, changed.stop)
        for changed in unsupported.changed_by_call(task.tid, number, (*arguments, 0, 0))
    )

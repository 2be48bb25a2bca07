"""Answers a thread that has rung the doorbell from inside the cache."""

import time

from brstack.engines.software import obstacles, syscalls
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.cache import Cache
from brstack.engines.software.cache.layout import Reason, Slot
from brstack.engines.software.doorbell import answer
from brstack.engines.software.task import Mode, Release, Space, Task

_BLOCKS_AHEAD = 2
_HALF_OUTBOX = layout.OUTBOX_SIZE // 2
_ARGUMENTS = ("rdi", "rsi", "rdx", "r10")


def serve(task: Task, mode: Mode) -> None:
    space, area = task.space, task.area
    if space is None or space.cache is None or area is None:
        return
    log, must_drain = task.log, area[Slot.NUDGED]
    area[Slot.NUDGED] = False
    if log and must_drain:
        log.drain(_HALF_OUTBOX)  # the thread can fill that while we take the rest
    reason = area[Slot.REQUEST]
    if reason and reason != Reason.HELD:
        if log and log.backlog > layout.OUTBOX_SIZE - layout.LARGEST_CHUNK:
            log.drain(_HALF_OUTBOX)
        _answer(task, space, space.cache, area, reason, mode)
    if log and must_drain and mode.is_continuous:
        log.flush()


def _answer(
    task: Task, space: Space, cache: Cache, area: ThreadArea, reason: int, mode: Mode
) -> None:
    area[Slot.REQUEST] = Reason.HELD
    if reason == Reason.SIGRETURN and task.log:
        task.log.return_from_handler()
    if reason == Reason.SYSCALL:
        can_go_on = _is_harmless_call(task, space, area)
    else:
        can_go_on = reason < Reason.MISS or _translate(task, space, cache, area, reason, mode)
    if can_go_on:
        answer(area.mailbox)
    elif mode.is_continuous and space.release is Release.NO:
        task.passing = reason == Reason.SYSCALL
        task.interrupt()
    else:
        area[Slot.STOP] = True
        answer(area.mailbox)


def translate(task: Task, space: Space, cache: Cache, pc: int, indirect: bool) -> int:
    """The offset of the block's entry, or 0 if there can be none."""
    space.code.learn(task.tid, pc)
    # Bursts explore while the thread is not waiting.
    return cache.translator.translate(pc, indirect, _BLOCKS_AHEAD * space.code.is_watched)


def _translate(
    task: Task, space: Space, cache: Cache, area: ThreadArea, reason: int, mode: Mode
) -> bool:
    pc = area[Slot.PC]
    if not cache.find_room():
        return False
    if reason == Reason.STALE:
        if space.code.is_volatile(pc):
            cache.translator.blocks.forget_at(pc)
        else:
            space.code.forget_around(pc)
    began = time.monotonic_ns()
    try:
        entry = translate(task, space, cache, pc, reason != Reason.MISS)
    except OSError:
        return False
    mode.has_waited(task, time.monotonic_ns() - began)
    if entry and reason == Reason.MISS:
        area[Slot.BLOCK], area[Slot.RESUME] = cache.base + entry, cache.routine("to_block")
    return bool(entry)


def _is_harmless_call(task: Task, space: Space, area: ThreadArea) -> bool:
    """Most changes of mappings touch no code, and the thread need not be stopped for them."""
    number = area.saved("rax") % 2**32
    if number not in (syscalls.MMAP, syscalls.MPROTECT, syscalls.MUNMAP, syscalls.MREMAP):
        return False
    arguments = (*map(area.saved, _ARGUMENTS), 0)
    if number == syscalls.MREMAP and arguments[3] & obstacles.MREMAP_FIXED:
        return False
    return not any(
        space.touches_cache(changed) or space.code.forget(changed.start, changed.stop)
        for changed in obstacles.changed_by_call(task.tid, number, arguments)
    )

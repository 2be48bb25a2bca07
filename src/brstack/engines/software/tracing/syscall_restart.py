"""Hides a stop from the system call that it interrupted.

The kernel restarts most calls by itself. Some fail with EINTR instead, which a program would not
see without a signal handler. Those are made again, and must still time out when they would have.
"""

import errno
import os
import re
import time
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

from brstack.engines.common import procfs
from brstack.engines.software.backend import Registers, syscalls
from brstack.engines.software.tracing import descriptors, transfers
from brstack.engines.software.tracing.memory import Memory

_ACCEPTING = {syscalls.ACCEPT, syscalls.ACCEPT4}
_WITH_MILLISECONDS = {syscalls.EPOLL_WAIT, syscalls.EPOLL_PWAIT}
# Which argument points at a call's timeout, and what the call returns when that runs out.
_TIMESPECS = {
    syscalls.EPOLL_PWAIT2: (3, 0),
    syscalls.IO_GETEVENTS: (4, 0),
    syscalls.IO_PGETEVENTS: (4, 0),
    syscalls.RT_SIGTIMEDWAIT: (2, -errno.EAGAIN),
    syscalls.SEMTIMEDOP: (3, -errno.EAGAIN),
}
_NEVER_RESTARTED = {*_WITH_MILLISECONDS, *_TIMESPECS, syscalls.SEMOP, syscalls.IO_URING_ENTER}
_URING_ABSOLUTE, _URING_REGISTERED = 32, 64
_C_LIBRARY = re.compile(r"/(libc(-[\d.]+)?\.so|ld-musl-)[^/]*$")


class Harm(IntEnum):
    """What a stop would do to the system call that a thread sleeps in."""

    NONE = 0
    WAKES = 1
    LATE = 2  # its timeout starts again
    CUT_SHORT = 3


class Timeout(NamedTuple):
    nanoseconds: int
    result: int


def was_interrupted(registers: Registers) -> bool:
    # close has let go of its descriptor by the time that it fails.
    return registers.result == -errno.EINTR and 0 <= registers.call != syscalls.CLOSE


def fails_when_woken(tid: int, number: int, arguments: tuple[int, ...], memory: Memory) -> bool:
    """Whether the call gives EINTR even for a signal that another thread has taken."""
    return number in _NEVER_RESTARTED or timeout_of(tid, number, arguments, memory) is not None


def timeout_of(tid: int, number: int, arguments: tuple[int, ...], memory: Memory) -> Timeout | None:
    """A restarted call would wait for all of this again."""
    if number in _WITH_MILLISECONDS:
        milliseconds = arguments[3] % 2**32
        return Timeout(milliseconds * 10**6, 0) if milliseconds < 2**31 else None
    if number in _TIMESPECS:
        index, result = _TIMESPECS[number]
        return _timespec(memory, arguments[index], result)
    if number == syscalls.IO_URING_ENTER:
        kind = arguments[3] & (transfers.URING_HAS_TIMEOUT | _URING_ABSOLUTE | _URING_REGISTERED)
        is_relative = kind == transfers.URING_HAS_TIMEOUT
        return _timespec(memory, is_relative * memory.words(arguments[4] + 16, 1)[0], -errno.ETIME)
    is_receiving = number in transfers.RECEIVING or number in _ACCEPTING
    if is_receiving or number in transfers.SENDING or number == syscalls.CONNECT:
        with suppress(OSError):
            if nanoseconds := descriptors.socket_timeout(tid, arguments[0], is_receiving):
                failure = errno.EINPROGRESS if number == syscalls.CONNECT else errno.EAGAIN
                return Timeout(nanoseconds, -failure)
    return None


def shorten_timeout(tid: int, registers: Registers, nanoseconds: int) -> None:
    """Lets a call that is about to restart time out in time, with no help from a tracer.

    The kernel promises to keep the argument's register, but the C library has no more use for it.
    """
    if registers.call in _WITH_MILLISECONDS and any(
        area.start <= registers.pc < area.end and _C_LIBRARY.search(area.path)
        for area in procfs.areas(tid, executable_only=True)
    ):
        registers.set_argument(3, -(-nanoseconds // 10**6))


def blocked_call(tid: int) -> tuple[int, tuple[int, ...], int] | None:
    """The number, arguments and address of the call that a thread sleeps in, without waking it."""
    number, *words = procfs.read(tid, "syscall").split()
    if len(words) < 8:
        return None
    *arguments, _, pc = (int(word, 16) for word in words)
    return int(number), tuple(arguments), pc


def harm_of_stop(tid: int, memory: Memory) -> Harm:
    call = blocked_call(tid)
    if call is None:
        return Harm.NONE
    with suppress(OSError):
        if transfers.awaited(tid, call[0], call[1], memory):
            return Harm.CUT_SHORT
    return Harm.LATE if timeout_of(tid, call[0], call[1], memory) else Harm.WAKES


def sleeps_soundly(tid: int, memory: Memory) -> bool:
    """Whether the thread sleeps in a call that the kernel would restart unnoticed."""
    call = blocked_call(tid)
    return call is not None and not (
        fails_when_woken(tid, *call[:2], memory) or transfers.awaited(tid, *call[:2], memory)
    )


def asleep_since(tid: int) -> int:
    """When a sleeping thread last ran, or a little later; 0 if the kernel does not say.

    The scheduler notes that by a clock of each processor's own, which falls behind the monotonic
    one. To read the same clock, we visit that processor.
    """
    allowed = os.sched_getaffinity(0)
    try:
        processor, then = procfs.stat(tid, tid).processor, procfs.last_ran(tid)
        os.sched_setaffinity(0, {processor})
        time.thread_time_ns()  # this brings our own note up to date
        slept = procfs.last_ran(os.getpid()) - then
        is_unmoved = then and procfs.stat(tid, tid).processor == processor
        return time.monotonic_ns() - max(slept, 0) if is_unmoved else 0
    except OSError:
        return 0
    finally:
        os.sched_setaffinity(0, allowed)


def _timespec(memory: Memory, address: int, result: int) -> Timeout | None:
    seconds, nanoseconds = memory.words(address, 2)
    return Timeout(seconds * 10**9 + nanoseconds, result) if address else None

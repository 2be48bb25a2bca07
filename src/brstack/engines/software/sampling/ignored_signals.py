"""Keeps bursts off the threads whose stops could let an ignored signal harm another thread.

The kernel queues even an ignored signal if the thread that it is addressed to is traced: the parent
for SIGCHLD, and otherwise the first thread. While that one is stopped, it wakes another instead.
That one has no tracer, and would fail its system call with EINTR.
"""

import signal
from contextlib import suppress
from weakref import WeakKeyDictionary

from brstack.engines.common import procfs
from brstack.engines.software.tracing import syscall_restart
from brstack.engines.software.tracing.task import TracedSpace

CHILDREN = "a child's exit could interrupt another thread's system call; use -c N"
TIMERS = "a signal that it ignores could interrupt another thread's system call; use -c N"
# Those that timers and other programs keep sending.
_FREQUENT = sum(
    1 << number - 1
    for number in (signal.SIGALRM, signal.SIGIO, signal.SIGUSR1, signal.SIGUSR2, signal.SIGPROF)
)
_QUIET_NS = 200_000_000


def has_risky_child(pid: int, tid: int, stat: procfs.Stat) -> bool:
    return _ignores_children(stat) and bool(procfs.children(pid, tid))


def ignores_timers(stat: procfs.Stat) -> bool:
    return stat.threads > 1 and bool(stat.ignored_signals & _FREQUENT)


class SignalRisks:
    def __init__(self) -> None:
        # Each process's count of its children's faults, and until when it counts as forking.
        self._forking: WeakKeyDictionary[TracedSpace, tuple[int, int]] = WeakKeyDictionary()

    def refusal(self, space: TracedSpace, tid: int, stat: procfs.Stat, now: int) -> str:
        """Why the thread should have no burst now, if so."""
        if self.keeps_forking(space, stat, now) or has_risky_child(space.pid, tid, stat):
            return CHILDREN
        return (
            TIMERS
            if tid == space.pid and ignores_timers(stat) and _has_fragile_thread(space)
            else ""
        )

    def keeps_forking(self, space: TracedSpace, stat: procfs.Stat, now: int) -> bool:
        """A fork that is under way shows nowhere, so it goes by the children that have ended."""
        # Those that ended before the first look may be long gone.
        faults, until = self._forking.get(space, (stat.child_faults, now * bool(stat.child_faults)))
        if faults != stat.child_faults:
            until = now + _QUIET_NS
        self._forking[space] = stat.child_faults, until
        return _ignores_children(stat) and now <= until


def _ignores_children(stat: procfs.Stat) -> bool:
    return stat.threads > 1 and not stat.catches(signal.SIGCHLD)


def _has_fragile_thread(space: TracedSpace) -> bool:
    """Whether one besides the first is running, or sleeps in a call that would not just restart."""
    for tid in set(procfs.threads(space.pid)) - {space.pid}:
        with suppress(OSError):
            if not syscall_restart.sleeps_soundly(tid, space.code.memory):
                return True
    return False

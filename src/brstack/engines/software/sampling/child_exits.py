"""Keeps bursts off the threads whose children's exits could harm another thread.

The kernel queues even an ignored SIGCHLD for a traced parent, and may wake any of its threads for
it. One that has no tracer would fail its system call with EINTR.
"""

import signal

from brstack.engines.common import procfs
from brstack.engines.software.tracing.task import Space

REASON = "a child's exit could interrupt another thread's system call; use -c N"
_QUIET_NS = 200_000_000


def could_interrupt(pid: int, tid: int, stat: procfs.Stat) -> bool:
    return _is_exposed(stat) and bool(procfs.children(pid, tid))


def keeps_forking(space: Space, stat: procfs.Stat, now: int) -> bool:
    """A fork that is under way shows nowhere, so it goes by the children that have just ended."""
    if stat.child_faults != space.child_faults:
        # Those that ended before the first look may be long gone.
        space.forking_until = now + (_QUIET_NS if space.was_looked_at else 0)
    space.child_faults, space.was_looked_at = stat.child_faults, True
    return _is_exposed(stat) and now <= space.forking_until


def _is_exposed(stat: procfs.Stat) -> bool:
    return stat.threads > 1 and not stat.catches(signal.SIGCHLD)

"""Linux's signals: their names, and what the kernel says of each one's cause."""

import os
import signal

from brstack.model.events import Ending, Signal

# An instruction raises these. Their numbers are the same on every processor that we record.
FAULTS = frozenset(
    {signal.SIGILL, signal.SIGTRAP, signal.SIGBUS, signal.SIGFPE, signal.SIGSEGV, signal.SIGSYS}
)
# The kernel's own doing, with no more said.
_SI_KERNEL = 0x80
# kill, sigqueue and tgkill.
_SENT = frozenset({0, -1, -6})


def signal_event(
    time: int, ids: tuple[int, int], number: int, ip: int, code: int, first: int
) -> Signal:
    """`first` is the first word of siginfo's union, whose meaning depends on the code."""
    address = first if number in FAULTS and 0 < code < _SI_KERNEL else None
    return Signal(time, *ids, number, ip, code, address, first % 2**32 if code in _SENT else None)


def ending_event(time: int, pid: int, wait_status: int) -> Ending:
    if os.WIFSIGNALED(wait_status):
        return Ending(time, pid, 0, os.WTERMSIG(wait_status), os.WCOREDUMP(wait_status))
    return Ending(time, pid, os.WEXITSTATUS(wait_status))

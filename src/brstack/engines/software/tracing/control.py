"""The supervisor's waiting, and the page in which all recorded processes can read its state."""

import ctypes
import math
import mmap
import os
import struct
import threading
from array import array
from contextlib import suppress

from brstack.engines.common import libc
from brstack.engines.software.backend import syscalls
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.segment import SharedSegment
from brstack.engines.software.tracing import permission
from brstack.engines.software.tracing.doorbell import Doorbell
from brstack.engines.software.tracing.memory import ProcFile
from brstack.engines.software.tracing.task import Task

_THREAD_SPINS = 3000
_TURN_NS = 100_000
_KEEP_POLICY = 0x08
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


class Control:
    def __init__(self) -> None:
        self.segment = SharedSegment(layout.PAGE, is_public=True)
        self._words = libc.view(self.segment.address, layout.PAGE).cast("I")
        self._doorbell = Doorbell(self.segment.address)
        self._askers: dict[int, Task] = {}
        self._load = ProcFile(os.getpid(), "../loadavg")
        self._processors = min(len(os.sched_getaffinity(0)), _processor_quota())
        self._has_spare = False
        self.take_child_signal = self._doorbell.take_child_signal
        self._words[layout.CHECKS_EXEC // 4] = permission.withholds_privileges()
        self._hold_lock()
        _ask_for_short_turns()
        self.judge_load()

    def listen_to(self, task: Task, mailbox: int) -> None:
        self._askers[mailbox] = task
        self._doorbell.watch(array("Q", self._askers).tobytes())

    def ignore(self, mailbox: int) -> None:
        del self._askers[mailbox]
        self._doorbell.watch(array("Q", self._askers).tobytes())

    def judge_load(self) -> None:
        """Spinning spares both sides a wake-up, but only if each has a processor to itself."""
        runnable = int(self._load.read().split()[3].partition(b"/")[0])
        self._has_spare = self._processors > 1 and runnable <= (os.cpu_count() or 1)
        self._words[layout.SPINS // 4] = _THREAD_SPINS if self._has_spare else 0

    def wait(self, now: int, until: int, spin: int) -> list[Task]:
        """Returns the threads that have asked for something. It may poll for `spin` ns first."""
        return [
            self._askers[mailbox]
            for mailbox in self._doorbell.wait(spin * self._has_spare, until - now)
        ]

    def _hold_lock(self) -> None:
        """The kernel marks a robust futex when its owner dies, however that happens."""
        self._words[layout.SUPERVISOR_LOCK // 4] = threading.get_native_id()
        # A list's head (first entry, offset to the word, entry in hand) and then its one entry.
        # It must outlast the interpreter, and no recorded process may reach it.
        head = libc.mmap(0, layout.PAGE, _READ_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        entry, lock = head + 24, self.segment.address + layout.SUPERVISOR_LOCK
        libc.view(head, 32)[:] = struct.pack("QqQQ", entry, lock - entry, 0, head)
        libc.syscall(syscalls.SET_ROBUST_LIST, head, 24, 0)


def _processor_quota() -> float:
    """How many processors' time a container allows. To spin would use up the program's share."""
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = file.read().split()
        return int(quota) // int(period)
    return math.inf


def _ask_for_short_turns() -> None:
    """From Linux 6.12, that lets us run as soon as we wake, even on a busy processor."""
    nice = os.getpriority(os.PRIO_PROCESS, 0)
    fields = struct.pack("IIQiIQ16x", 48, 0, _KEEP_POLICY, nice, 0, _TURN_NS)
    attributes = ctypes.create_string_buffer(fields)
    with suppress(OSError):
        libc.syscall(syscalls.SCHED_SETATTR, 0, ctypes.addressof(attributes), 0)

"""Puts in a trace its signals, and how each emulated process ended.

QEMU tells plug-ins of neither, so they are pieced together from what the plug-in can see.
"""

import fcntl
import struct
from contextlib import suppress
from signal import SIGKILL
from typing import NamedTuple

from brstack.engines.common import procfs
from brstack.engines.emulator.log import Fault
from brstack.engines.emulator.threads import EmulatedThread, SharedRecorder
from brstack.model.events import Signal
from brstack.model.signals import SI_TKILL, ending_event, signal_event

# struct pidfd_info, of which only the mask and the wait status matter here.
_PIDFD_INFO = struct.Struct("=Q52xi")
_PIDFD_GET_INFO, _HAS_STATUS = 0xC040FF0B, 8


class _Cause(NamedTuple):
    """A signal's number, its code, and its address or sender."""

    number: int
    code: int
    detail: int


class Endings:
    """Does nothing unless the recording is a trace."""

    def __init__(self, recorder: SharedRecorder) -> None:
        self._recorder = recorder
        # The wait statuses that are known before their processes are seen to have gone.
        self.statuses: dict[int, int] = {}
        # By tid, the latest signal that was sent to that very thread.
        self._sent: dict[int, _Cause] = {}
        # By pid, the threads that were there to the end, each with the signal it last had coming.
        self._last: dict[int, list[tuple[EmulatedThread, _Cause | None]]] = {}

    def on_tgkill(self, sender: int, tid: int, number: int) -> None:
        self._sent[tid] = _Cause(number, SI_TKILL, sender)

    def on_handler(self, thread: EmulatedThread, signals: int, fault: Fault | None) -> None:
        """`signals` has a bit for each of those that the handler may have been entered for."""
        cause = self._cause(thread, fault)
        if cause and signals >> cause.number - 1 & 1:
            self._write_signal(thread, cause.number, cause)
        else:
            self._write_signal(thread, signals.bit_length() * (signals.bit_count() == 1), None)

    def on_last_thread(self, thread: EmulatedThread, fault: Fault | None) -> None:
        self._last.setdefault(thread.pid, []).append((thread, self._cause(thread, fault)))

    def on_death(self, pid: int, pidfd: int | None) -> None:
        threads, status = self._last.pop(pid, []), self.statuses.pop(pid, None)
        if not self._recorder.is_trace or self._recorder.is_over:
            return
        if status is None and pidfd is not None:
            status = _wait_status(pid, pidfd)
        if status is None:
            status = next((cause.number for _, cause in threads if cause and cause.code > 0), None)
        if status is None:
            return
        ending = ending_event(self._recorder.now, pid, status)
        struck = [each for each in threads if each[1] and each[1].number == ending.signal]
        if struck:
            self._write_signal(struck[0][0], ending.signal, struck[0][1])
        elif len(threads) == 1 and ending.signal not in (0, SIGKILL):
            self._write_signal(threads[0][0], ending.signal, None)
        self._recorder.output.write(ending)

    def _cause(self, thread: EmulatedThread, fault: Fault | None) -> _Cause | None:
        sent = self._sent.pop(thread.tid, None)
        return _Cause(*fault) if fault else sent

    def _write_signal(self, thread: EmulatedThread, number: int, cause: _Cause | None) -> None:
        now, ids, ip = self._recorder.now, (thread.pid, thread.tid), thread.follower.stopped_at
        if self._recorder.is_trace and cause:
            thread.write(signal_event(now, ids, number, ip, cause.code, cause.detail))
        elif self._recorder.is_trace:
            thread.write(Signal(now, *ids, number, ip))


def _wait_status(pid: int, pidfd: int) -> int | None:
    """Of a process that has ended. Before Linux 6.15, it is gone once the parent has taken it."""
    with suppress(OSError):
        state, *_, status = procfs.read(pid, "stat").rpartition(")")[2].split()
        if state == "Z":
            return int(status)
    with suppress(OSError):
        answer = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_HAS_STATUS, 0))
        mask, found = _PIDFD_INFO.unpack(answer)
        return int(found) if mask & _HAS_STATUS else None
    return None

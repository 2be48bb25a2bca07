"""ptrace's requests and reports. One for a thread that was killed raises ProcessLookupError."""

import ctypes
import os
import signal
import struct
from typing import NamedTuple

from brstack.engines.common import libc
from brstack.engines.software.tracing import seizure

FORK, VFORK, CLONE, EXEC, EXIT, STOP = 1, 2, 3, 4, 6, 128
SYSCALL_TRAP = signal.SIGTRAP | 0x80

TRACEME, ATTACH, SEIZE = 0, 16, 0x4206
_CONT, _SINGLESTEP, _DETACH, _SYSCALL = 7, 9, 17, 24
_SETOPTIONS, _GETEVENTMSG, _GETSIGINFO, _SETSIGINFO = range(0x4200, 0x4204)
_INTERRUPT, _LISTEN, _GET_RSEQ_CONFIGURATION = 0x4207, 0x4208, 0x420F
_MARK_SYSCALLS = 1
_OPTIONS = _MARK_SYSCALLS | sum(1 << event for event in (FORK, VFORK, CLONE, EXEC, EXIT))
_SUSPEND_SECCOMP = 1 << 21
_ALL_THREADS = 0x40000000
_PEEK_AT_STOP = os.WEXITED | os.WNOHANG | os.WNOWAIT | _ALL_THREADS


class SignalInfo(ctypes.Structure):
    _fields_ = (
        ("number", ctypes.c_int),
        ("errno", ctypes.c_int),
        ("code", ctypes.c_int),
        ("address", ctypes.c_uint64),
        ("rest", ctypes.c_char * 104),
    )


class WaitReport(NamedTuple):
    """A thread has stopped, or has ended with `wait_status`."""

    tid: int
    signal: int = 0
    event: int = 0
    wait_status: int | None = None


def next_report() -> WaitReport | None:
    """A signal's stop is only peeked at: were we to die now, the thread would still get it."""
    try:
        seen = os.waitid(os.P_ALL, 0, _PEEK_AT_STOP)
    except ChildProcessError:
        return None
    if seen is None:
        return None
    if seen.si_code == os.CLD_TRAPPED and seen.si_status < SYSCALL_TRAP:
        return WaitReport(seen.si_pid, seen.si_status)
    tid, status = os.waitpid(seen.si_pid, os.WNOHANG | _ALL_THREADS)
    if not tid:
        return next_report()
    if os.WIFSTOPPED(status):
        return WaitReport(tid, os.WSTOPSIG(status), status >> 16)
    return WaitReport(tid, wait_status=status)


def seize(tid: int) -> None:
    seizure.seize(tid, _OPTIONS)


def suspend_seccomp(tid: int, suspended: bool) -> None:
    libc.ptrace(_SETOPTIONS, tid, 0, _OPTIONS | _SUSPEND_SECCOMP * suspended)


def interrupt(tid: int) -> None:
    """A thread that is stopped already will stop again before it runs any code."""
    libc.ptrace(_INTERRUPT, tid, 0, 0)


def resume(tid: int, signal_number: int = 0, *, until_syscall: bool = False) -> None:
    libc.ptrace(_SYSCALL if until_syscall else _CONT, tid, 0, signal_number)


def step(tid: int) -> None:
    libc.ptrace(_SINGLESTEP, tid, 0, 0)


def listen(tid: int) -> None:
    libc.ptrace(_LISTEN, tid, 0, 0)


def detach(tid: int) -> None:
    libc.ptrace(_DETACH, tid, 0, 0)


def signal_info(tid: int) -> SignalInfo:
    result = SignalInfo()
    libc.ptrace(_GETSIGINFO, tid, 0, ctypes.addressof(result))
    return result


def set_signal_info(tid: int, info: SignalInfo) -> None:
    libc.ptrace(_SETSIGINFO, tid, 0, ctypes.addressof(info))


def message(tid: int) -> int:
    result = ctypes.c_ulong()
    libc.ptrace(_GETEVENTMSG, tid, 0, ctypes.addressof(result))
    return result.value


def is_entering_syscall(tid: int) -> bool:
    return message(tid) == 1


def rseq_area(tid: int) -> int:
    """Where the thread's `struct rseq` lies, or 0."""
    result = ctypes.create_string_buffer(24)
    libc.ptrace(_GET_RSEQ_CONFIGURATION, tid, len(result), ctypes.addressof(result))
    return int(struct.unpack_from("Q", result)[0])

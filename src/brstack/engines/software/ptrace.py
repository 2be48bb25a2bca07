"""ptrace on x86-64. A call on a thread that has just been killed raises ProcessLookupError."""

import ctypes
import errno
import os
import signal
import struct
from typing import NamedTuple

from brstack.engines.software import libc, syscalls

FORK, VFORK, CLONE, EXEC, EXIT, STOP = 1, 2, 3, 4, 6, 128
SYSCALL_TRAP = signal.SIGTRAP | 0x80
USER_64_BIT = 0x33
TRAP_FLAG = 0x100

TRACEME, ATTACH, SEIZE = 0, 16, 0x4206
CONT, _SINGLESTEP, GETREGS, SETREGS, _DETACH, _SYSCALL = 7, 9, 12, 13, 17, 24
_SETOPTIONS, _GETEVENTMSG, _GETSIGINFO, _SETSIGINFO = range(0x4200, 0x4204)
INTERRUPT, _LISTEN, GET_RSEQ_CONFIGURATION = 0x4207, 0x4208, 0x420F
_MARK_SYSCALLS = 1
_OPTIONS = _MARK_SYSCALLS | sum(1 << event for event in (FORK, VFORK, CLONE, EXEC, EXIT))
_SUSPEND_SECCOMP = 1 << 21
_ALL_THREADS = 0x40000000
PEEK_AT_STOP = os.WEXITED | os.WNOHANG | os.WNOWAIT | _ALL_THREADS

RESTART_WITHOUT_HANDLER = -514
_RESTART_BLOCK = -516
_RESTARTS = (-512, -513, RESTART_WITHOUT_HANDLER, _RESTART_BLOCK)
INTERRUPTIONS = (-errno.EINTR, *_RESTARTS)

NAMES = [
    "r15",
    "r14",
    "r13",
    "r12",
    "rbp",
    "rbx",
    "r11",
    "r10",
    "r9",
    "r8",
    "rax",
    "rcx",
    "rdx",
    "rsi",
    "rdi",
    "orig_rax",
    "rip",
    "cs",
    "eflags",
    "rsp",
    "ss",
    "fs_base",
    "gs_base",
    "ds",
    "es",
    "fs",
    "gs",
]


class Registers(ctypes.Structure):
    """`rax` and `orig_rax` are signed. `orig_rax` is a call's number, or negative outside one."""

    _fields_ = tuple((name, ctypes.c_int64 if "rax" in name else ctypes.c_uint64) for name in NAMES)
    rax: int
    rip: int
    rsp: int
    orig_rax: int
    eflags: int

    def copy(self) -> "Registers":
        return Registers.from_buffer_copy(self)

    @property
    def arguments(self) -> tuple[int, ...]:
        return self.rdi, self.rsi, self.rdx, self.r10, self.r8

    @property
    def restarting(self) -> bool:
        """Unless a handler runs first, the kernel will make the same system call again."""
        return self.orig_rax >= 0 and self.rax in _RESTARTS

    def restart_by_hand(self) -> None:
        if self.restarting:
            self.rax = syscalls.RESTART_SYSCALL if self.rax == _RESTART_BLOCK else self.orig_rax
            self.rip -= 2
        self.orig_rax = -1


class SignalInfo(ctypes.Structure):
    _fields_ = (
        ("number", ctypes.c_int),
        ("errno", ctypes.c_int),
        ("code", ctypes.c_int),
        ("address", ctypes.c_uint64),
        ("rest", ctypes.c_char * 104),
    )


class Report(NamedTuple):
    """A thread has stopped, or has ended with `wait_status`."""

    tid: int
    signal: int = 0
    event: int = 0
    wait_status: int | None = None


def next_report() -> Report | None:
    """A signal's stop is only peeked at: were we to die now, the thread would still get it."""
    try:
        seen = os.waitid(os.P_ALL, 0, PEEK_AT_STOP)
    except ChildProcessError:
        return None
    if seen is None:
        return None
    if seen.si_code == os.CLD_TRAPPED and seen.si_status < SYSCALL_TRAP:
        return Report(seen.si_pid, seen.si_status)
    tid, status = os.waitpid(seen.si_pid, os.WNOHANG | _ALL_THREADS)
    if not tid:
        return next_report()
    if os.WIFSTOPPED(status):
        return Report(tid, os.WSTOPSIG(status), status >> 16)
    return Report(tid, wait_status=status)


def seize(tid: int) -> None:
    libc.ptrace(SEIZE, tid, 0, _OPTIONS)


def suspend_seccomp(tid: int, suspended: bool) -> None:
    libc.ptrace(_SETOPTIONS, tid, 0, _OPTIONS | _SUSPEND_SECCOMP * suspended)


def interrupt(tid: int) -> None:
    """A thread that is stopped already will stop again before it runs any code."""
    libc.ptrace(INTERRUPT, tid, 0, 0)


def resume(tid: int, signal_number: int = 0, *, until_syscall: bool = False) -> None:
    libc.ptrace(_SYSCALL if until_syscall else CONT, tid, 0, signal_number)


def step(tid: int) -> None:
    libc.ptrace(_SINGLESTEP, tid, 0, 0)


def listen(tid: int) -> None:
    libc.ptrace(_LISTEN, tid, 0, 0)


def detach(tid: int) -> None:
    libc.ptrace(_DETACH, tid, 0, 0)


def registers(tid: int) -> Registers:
    result = Registers()
    libc.ptrace(GETREGS, tid, 0, ctypes.addressof(result))
    return result


def set_registers(tid: int, values: Registers) -> None:
    libc.ptrace(SETREGS, tid, 0, ctypes.addressof(values))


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
    libc.ptrace(GET_RSEQ_CONFIGURATION, tid, len(result), ctypes.addressof(result))
    return int(struct.unpack_from("Q", result)[0])

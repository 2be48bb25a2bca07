# cython: boundscheck=False
"""Starts a burst in the plain case: the thread is running its own code.

The dispatcher can do the same for any stop, but the thread stands still meanwhile, and Python
that has slept since the last burst takes three times as long.
"""

import signal
from collections.abc import Callable
from typing import NamedTuple

import cython
from cython.cimports.brstack.engines.software.tracing import kernel
from cython.cimports.brstack.model.bits import bytearray_start
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcmp

from brstack.engines.software.backend import entry, machine_code
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.tracing import ptrace

_STATUS_FIELDS = (
    "Uid",
    "VmExe",
    "VmLib",
    "Seccomp",
    "Seccomp_filters",
    machine_code.FEATURES_FIELD,
)

_LINE_STARTS = tuple(f"\n{name}:".encode() for name in _STATUS_FIELDS)
_text = cython.declare(bytearray, bytearray(1 << 14))
_words = cython.declare(bytearray, bytearray(512))

_STOPPED = cython.declare(cython.int, signal.SIGTRAP | ptrace.STOP << 8)
_PEEK = cython.declare(cython.int, ptrace.PEEK_AT_STOP)
_INTERRUPT = cython.declare(cython.long, ptrace.INTERRUPT)
_GETREGS = cython.declare(cython.long, entry.GET_REGISTERS)
_SETREGS = cython.declare(cython.long, entry.SET_REGISTERS)
_CONT = cython.declare(cython.long, ptrace.CONT)
_GET_RSEQ = cython.declare(cython.long, ptrace.GET_RSEQ_CONFIGURATION)
_MOST_CODE = cython.declare(uint64_t, layout.MOST_CODE)
_LONGEST_WAIT_NS = cython.declare(int64_t, 100_000)

_SELF = cython.declare(uint64_t, Slot.SELF)


class Snapshot(NamedTuple):
    """All that is inspected before a burst."""

    # From the thread's status: whose it is, how much code it has, and what it may not do.
    status: bytes
    # Changes whenever any thread of the process takes a page fault.
    faults: list[bytes]
    # False if the program has unmapped or replaced our memory.
    is_intact: bool


@cython.final
@cython.cclass
class FastEntry:
    """Takes descriptors of the thread's status, and of its process's stat and memory."""

    _tid: cython.long
    _status: cython.int
    _stat: cython.int
    _memory: cython.int
    _base: uint64_t
    _thread_base: uint64_t
    _slots: cython.size_t
    _window: cython.size_t
    _seen: tuple[bytes, list[bytes], bool]

    def __init__(self, tid: int, descriptors: tuple[int, int, int]) -> None:
        self._tid = tid
        self._status, self._stat, self._memory = descriptors

    def aim(self, base: int, window: int, thread_base: int, slots: int) -> None:
        """Takes the addresses of the cache and of the thread's slots: the process's, and ours."""
        self._base, self._window, self._thread_base, self._slots = base, window, thread_base, slots

    def look(self) -> Snapshot:
        self._seen = self._look()
        return Snapshot(*self._seen)

    @cython.cfunc
    def _look(self) -> tuple[bytes, list[bytes], bool]:
        status: bytes = _read(self._status)
        lines = []
        start: cython.Py_ssize_t
        for name in _LINE_STARTS:
            if (start := status.find(name)) > 0:
                lines.append(status[start + 1 : status.find(b"\n", start + 1) + 1])
        stat: bytes = _read(self._stat)
        word = cython.cast(cython.p_ulong, bytearray_start(_text))
        is_intact = not self._base or (
            kernel.pread(self._memory, word, 8, self._thread_base + _SELF) == 8
            and word[0] == self._thread_base
            and kernel.pread(self._memory, word, 16, self._base) == 16
            and memcmp(word, cython.cast(cython.p_void, self._window), 16) == 0
        )
        return b"".join(lines), stat[stat.rfind(b")") :].split(None, 11)[8:11:2], is_intact

    def attempt(
        self,
        judge: Callable[[Snapshot], None],
        translate: Callable[[int], int],
        routine: uint64_t,
    ) -> bool:
        """Interrupts the thread. On failure its stop has yet to be reported, and is untouched.

        Calls `judge` if anything has changed since the last look.
        """
        registers = cython.cast(cython.p_ulong, bytearray_start(_words))
        kernel.syscall(kernel.SYS_ptrace, _INTERRUPT, self._tid, cython.NULL, cython.NULL)
        if not self._await_stop() or self._ask(_GETREGS, 0, registers):
            return False
        registers_at: cython.size_t = cython.cast(cython.size_t, registers)
        pc: uint64_t = entry.plain_pc(registers_at)
        if not pc or pc - self._base < _MOST_CODE or self._has_armed_rseq():
            return False
        if (seen := self._look()) != self._seen:
            judge(Snapshot(*seen))
        if not translate(pc):
            return False
        entry.send_in(registers_at, self._slots, self._thread_base, routine)
        return not (self._ask(_SETREGS, 0, registers) or self._ask(_CONT, 0, cython.NULL))

    @cython.cfunc
    @cython.exceptval(check=False)
    def _ask(self, request: cython.long, size: cython.long, data: cython.p_void) -> cython.bint:
        """Returns whether it failed."""
        return kernel.syscall(kernel.SYS_ptrace, request, self._tid, size, data) < 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def _await_stop(self) -> cython.bint:
        info = cython.declare(kernel.siginfo_t)
        deadline: int64_t = kernel.now() + _LONGEST_WAIT_NS
        info.si_pid = 0
        while not info.si_pid and kernel.now() < deadline:
            kernel.waitid(kernel.P_PID, self._tid, cython.address(info), _PEEK)
        return (
            info.si_pid != 0 and info.si_code == kernel.CLD_TRAPPED and info.si_status == _STOPPED
        )

    @cython.cfunc
    @cython.exceptval(check=False)
    def _has_armed_rseq(self) -> cython.bint:
        word = cython.cast(cython.p_ulong, bytearray_start(_text))
        if self._ask(_GET_RSEQ, 24, word):
            return True
        return word[0] != 0 and (
            kernel.pread(self._memory, word, 8, word[0] + 8) != 8 or word[0] != 0
        )


@cython.cfunc
def _read(descriptor: cython.int) -> bytes:
    text = bytearray_start(_text)
    size: cython.long = kernel.pread(descriptor, text, len(_text), 0)
    if size <= 0:
        raise ProcessLookupError
    return text[:size]

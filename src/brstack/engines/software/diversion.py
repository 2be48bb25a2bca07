# cython: boundscheck=False
"""Starts a burst in the plain case: the thread is running its own code.

The driver can do the same for any stop, but the thread stands still meanwhile, and Python that has
slept since the last burst takes three times as long.
"""

import signal
from collections.abc import Callable
from typing import NamedTuple

import cython
from cython.cimports.brstack.engines.software import kernel
from cython.cimports.brstack.model.bits import bytearray_start
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcmp

from brstack.engines.software import ptrace
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.layout import Slot

_STATUS_FIELDS = ("VmExe", "VmLib", "Seccomp", "Seccomp_filters", "x86_Thread_features")

_LINE_STARTS = tuple(f"\n{name}:".encode() for name in _STATUS_FIELDS)
_text = cython.declare(bytearray, bytearray(1 << 14))
_words = cython.declare(bytearray, bytearray(512))

_STOPPED = cython.declare(cython.int, signal.SIGTRAP | ptrace.STOP << 8)
_PEEK = cython.declare(cython.int, ptrace.PEEK_AT_STOP)
_INTERRUPT = cython.declare(cython.long, ptrace.INTERRUPT)
_GETREGS = cython.declare(cython.long, ptrace.GETREGS)
_SETREGS = cython.declare(cython.long, ptrace.SETREGS)
_CONT = cython.declare(cython.long, ptrace.CONT)
_GET_RSEQ = cython.declare(cython.long, ptrace.GET_RSEQ_CONFIGURATION)
_USER_64_BIT = cython.declare(uint64_t, ptrace.USER_64_BIT)
_TRAP_FLAG = cython.declare(uint64_t, ptrace.TRAP_FLAG)
_MOST_CODE = cython.declare(uint64_t, layout.MOST_CODE)
_LONGEST_WAIT_NS = cython.declare(int64_t, 100_000)

_R11 = cython.declare(cython.int, ptrace.NAMES.index("r11"))
_ORIG_RAX = cython.declare(cython.int, ptrace.NAMES.index("orig_rax"))
_RIP = cython.declare(cython.int, ptrace.NAMES.index("rip"))
_CS = cython.declare(cython.int, ptrace.NAMES.index("cs"))
_EFLAGS = cython.declare(cython.int, ptrace.NAMES.index("eflags"))
_GS_BASE = cython.declare(cython.int, ptrace.NAMES.index("gs_base"))

# An answer to a request from its last stay would send a thread astray.
_STALE = Slot.LOG, Slot.START, Slot.HEAD, Slot.TAIL, Slot.STOP, Slot.LEFT, Slot.REQUEST
_CLEARED = tuple(slot // 8 for slot in _STALE)
_PROGRAM_GS = cython.declare(cython.int, Slot.PROGRAM_GS // 8)
_PC = cython.declare(cython.int, Slot.PC // 8)
_SELF = cython.declare(uint64_t, Slot.SELF)
_SAVED_R11 = cython.declare(cython.int, layout.saved_slot("r11") // 8)


class Sight(NamedTuple):
    """All that is inspected before a burst."""

    # The lines of the thread's status that say how much code it has, and what it may not do.
    status: bytes
    # Changes whenever any thread of the process takes a page fault.
    faults: list[bytes]
    # False if the program has unmapped or replaced our memory.
    is_intact: bool


@cython.final
@cython.cclass
class Diversion:
    """Takes descriptors of the thread's status, and of its process's stat and memory."""

    _tid: cython.long
    _status: cython.int
    _stat: cython.int
    _memory: cython.int
    _base: uint64_t
    _gs_base: uint64_t
    _slots: cython.size_t
    _window: cython.size_t
    _seen: tuple[bytes, list[bytes], bool]

    def __init__(self, tid: int, descriptors: tuple[int, int, int]) -> None:
        self._tid = tid
        self._status, self._stat, self._memory = descriptors

    def aim(self, base: int, window: int, gs_base: int, slots: int) -> None:
        """Takes the addresses of the cache and of the thread's slots: the process's, and ours."""
        self._base, self._window, self._gs_base, self._slots = base, window, gs_base, slots

    def look(self) -> Sight:
        self._seen = self._look()
        return Sight(*self._seen)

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
            kernel.pread(self._memory, word, 8, self._gs_base + _SELF) == 8
            and word[0] == self._gs_base
            and kernel.pread(self._memory, word, 16, self._base) == 16
            and memcmp(word, cython.cast(cython.p_void, self._window), 16) == 0
        )
        return b"".join(lines), stat[stat.rfind(b")") :].split(None, 11)[8:11:2], is_intact

    def attempt(
        self,
        judge: Callable[[Sight], None],
        translate: Callable[[int, bool, int], int],
        routine: uint64_t,
    ) -> bool:
        """Interrupts the thread. On failure its stop has yet to be reported, and is untouched.

        Calls `judge` if anything has changed since the last look.
        """
        registers = cython.cast(cython.p_ulong, bytearray_start(_words))
        kernel.syscall(kernel.SYS_ptrace, _INTERRUPT, self._tid, cython.NULL, cython.NULL)
        if not self._await_stop() or self._ask(_GETREGS, 0, registers):
            return False
        if (
            cython.cast(int64_t, registers[_ORIG_RAX]) >= 0
            or registers[_CS] != _USER_64_BIT
            or registers[_EFLAGS] & _TRAP_FLAG
            or registers[_RIP] - self._base < _MOST_CODE
            or self._has_armed_rseq()
        ):
            return False
        if (seen := self._look()) != self._seen:
            judge(Sight(*seen))
        if not translate(registers[_RIP], True, 0):
            return False
        send_in(cython.cast(cython.size_t, registers), self._slots, self._gs_base, routine)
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


@cython.ccall
def send_in(
    registers_at: cython.size_t, slots_at: cython.size_t, gs_base: uint64_t, routine: uint64_t
) -> cython.void:
    """Changes a stopped thread's registers, and its slots, so that it goes on at `routine`."""
    registers, slots = (
        cython.cast(cython.p_ulong, registers_at),
        cython.cast(cython.p_ulong, slots_at),
    )
    slot: cython.int
    for slot in _CLEARED:
        slots[slot] = 0
    slots[_PROGRAM_GS], registers[_GS_BASE] = registers[_GS_BASE], gs_base
    slots[_SAVED_R11], registers[_R11] = registers[_R11], 0
    slots[_PC], registers[_RIP] = registers[_RIP], routine
    registers[_ORIG_RAX] = cython.cast(uint64_t, -1)

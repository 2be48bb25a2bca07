"""Has a stopped thread make a system call of ours."""

import os
import struct
from functools import cache

from brstack.engines import procfs
from brstack.engines.software import ptrace, syscalls
from brstack.engines.software.cache.arena import Call, give_segment
from brstack.engines.software.images import VDSO
from brstack.engines.software.memory import Memory
from brstack.engines.software.obstacles import Unrecordable
from brstack.engines.software.ptrace import Registers

FILTERED = "its seccomp filter may forbid the system calls that map the code cache"

_MOVABS = {"rax": 0xB848, "rcx": 0xB948, "rdx": 0xBA48, "rsi": 0xBE48, "rdi": 0xBF48, "r11": 0xBB49}
_JUMP_TO_NEXT_WORD = b"\xff\x25\0\0\0\0"
_STUB_SIZE = 80


@cache
def _own_filters() -> str:
    return procfs.status(os.getpid()).get("Seccomp_filters", "0")


def has_own_filter(status: dict[str, str]) -> bool:
    """A filter that we share has already let us make the same calls."""
    return status.get("Seccomp") == "1" or status.get("Seccomp_filters", "0") != _own_filters()


def find_padding(tid: int, memory: Memory) -> int:
    """Unused bytes that the process may run: the end of the vDSO, or else of some other code."""
    areas = procfs.areas(tid, executable_only=True)
    for area in sorted(areas, key=lambda area: area.path != VDSO):
        start = area.end - _STUB_SIZE
        if area.permissions == "r-xp" and memory.read(start, _STUB_SIZE) == bytes(_STUB_SIZE):
            return start
    raise Unrecordable("its code has no padding to borrow")


class Injection:
    """Begins the call; resume the thread until the call's exit, then `end` it.

    The call is made from a stub that goes on to put every register back, so the thread comes to
    no harm if the supervisor dies meanwhile.
    """

    def __init__(
        self, tid: int, registers: Registers, call: Call, memory: Memory, padding: int
    ) -> None:
        self.call = call
        self._tid, self._registers, self._memory, self._padding = tid, registers, memory, padding
        status = procfs.status(tid)
        self._filtered = has_own_filter(status)
        self._lent = False
        if call.number == syscalls.SHMAT:
            self._prepare_segment(int(status["Uid"].split()[1]))
        if self._filtered:
            try:
                ptrace.suspend_seccomp(tid, True)
            except ProcessLookupError:
                raise
            except OSError:
                raise Unrecordable(FILTERED) from None
        memory.write(padding, _stub(registers))
        calling = registers.copy()
        calling.rip, calling.rax, calling.orig_rax = padding, call.number, -1
        calling.rdi, calling.rsi, calling.rdx = call.arguments
        ptrace.set_registers(tid, calling)

    def end(self) -> Registers:
        """Returns the thread to the state it was in, whether or not the call was made."""
        ptrace.set_registers(self._tid, self._registers)
        self._memory.write(self._padding, bytes(_STUB_SIZE))
        if self._filtered:
            ptrace.suspend_seccomp(self._tid, False)
        if self._lent:
            give_segment(self.call.arguments[0], os.geteuid())
        return self._registers

    def _prepare_segment(self, uid: int) -> None:
        if not os.path.samefile(f"/proc/{self._tid}/ns/ipc", "/proc/self/ns/ipc"):
            raise Unrecordable("it has an IPC namespace of its own")
        if uid != os.geteuid():
            give_segment(self.call.arguments[0], uid)
            self._lent = True


def _stub(registers: Registers) -> bytes:
    resumed = registers.copy()
    resumed.restart_by_hand()
    moves = (
        struct.pack("<HQ", opcode, getattr(resumed, name) % 2**64)
        for name, opcode in _MOVABS.items()
    )
    return (
        syscalls.INSTRUCTION + b"".join(moves) + _JUMP_TO_NEXT_WORD + struct.pack("<Q", resumed.rip)
    )

"""A stopped thread's registers, as ptrace gives them, under names that suit any processor."""

import ctypes

from brstack.engines.common import libc
from brstack.engines.software.x86_64 import syscalls

_GETREGS, _SETREGS = 12, 13
_USER_64_BIT = 0x33
_TRAP_FLAG = 0x100

# rip, rsp, rax and orig_rax go by their jobs.
_NAMES = (
    *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "result", "rcx", "rdx"),
    *("rsi", "rdi", "call", "pc", "cs", "eflags", "sp", "ss", "fs_base", "gs_base"),
    *("ds", "es", "fs", "gs"),
)
ARGUMENTS = ("rdi", "rsi", "rdx", "r10", "r8", "r9")
_SIGNED = ("result", "call")


class Registers(ctypes.Structure):
    """A stopped thread's general registers.

    `call` is the number of the system call that the thread is in, or negative outside one.
    """

    _fields_ = tuple(
        (name, ctypes.c_int64 if name in _SIGNED else ctypes.c_uint64) for name in _NAMES
    )
    result: int
    call: int
    pc: int
    sp: int
    eflags: int

    @classmethod
    def of(cls, tid: int) -> "Registers":
        registers = cls()
        libc.ptrace(_GETREGS, tid, 0, ctypes.addressof(registers))
        return registers

    def give_to(self, tid: int) -> None:
        libc.ptrace(_SETREGS, tid, 0, ctypes.addressof(self))

    def copy(self) -> "Registers":
        return Registers.from_buffer_copy(self)

    @property
    def rax(self) -> int:
        return self.result

    @rax.setter
    def rax(self, value: int) -> None:
        self.result = value

    @property
    def arguments(self) -> tuple[int, ...]:
        return self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9

    def set_argument(self, index: int, value: int) -> None:
        setattr(self, ARGUMENTS[index], value)

    @property
    def is_64_bit(self) -> bool:
        return bool(self.cs == _USER_64_BIT)

    @property
    def steps_itself(self) -> bool:
        return bool(self.eflags & _TRAP_FLAG)

    @property
    def restarting(self) -> bool:
        """Unless a handler runs first, the kernel will make the same system call again."""
        return self.call >= 0 and self.result in syscalls.RESTARTS

    @property
    def next_pc(self) -> int:
        return self.pc - len(syscalls.INSTRUCTION) * self.restarting

    def restart_by_hand(self) -> None:
        if self.restarting:
            self.pc = self.next_pc
            is_block = self.result == syscalls.RESTART_BLOCK
            self.result = syscalls.RESTART_SYSCALL if is_block else self.call
        self.call = -1

    def undo_call(self) -> None:
        """For a thread that has stopped on its way into a system call."""
        self.pc, self.result, self.call = self.pc - len(syscalls.INSTRUCTION), self.call, -1

    def prepare_call(self, pc: int, number: int, arguments: tuple[int, int, int]) -> None:
        """Has the thread make a system call with the instruction at `pc`."""
        self.pc, self.result, self.call = pc, number, -1
        self.rdi, self.rsi, self.rdx = arguments

"""Machine code that the supervisor writes into a process, or has to recognise there."""

import struct

from brstack.arch.x86_64 import branch_type
from brstack.engines.software.x86_64 import operands, syscalls
from brstack.engines.software.x86_64.registers import Registers
from brstack.model.branch import BranchType

STUB_SIZE = 80
LONGEST_INSTRUCTION = 15
BREAKPOINT = b"\xcc"
# A system call that does not return if it succeeds.
FINAL_CALL = syscalls.INSTRUCTION + b"\x0f\x0b"
# The instruction with which a program starts to single-step itself: popf.
STARTS_STEPPING = b"\x9d"
# The line of a thread's status that says whether it has a shadow stack.
FEATURES_FIELD = "x86_Thread_features"

_MOVABS = {"rax": 0xB848, "rcx": 0xB948, "rdx": 0xBA48, "rsi": 0xBE48, "rdi": 0xBF48, "r11": 0xBB49}
_JUMP_TO_NEXT_WORD = b"\xff\x25\0\0\0\0"


def call_stub(registers: Registers) -> bytes:
    """Makes one system call, and then goes on as a thread with these registers would have."""
    resumed = registers.copy()
    resumed.restart_by_hand()
    moves = (
        struct.pack("<HQ", opcode, getattr(resumed, name) % 2**64)
        for name, opcode in _MOVABS.items()
    )
    return (
        syscalls.INSTRUCTION + b"".join(moves) + _JUMP_TO_NEXT_WORD + struct.pack("<Q", resumed.pc)
    )


def has_shadow_stack(status: dict[str, str]) -> bool:
    return "shstk" in status.get(FEATURES_FIELD, "")


def identify(code: bytes, address: int) -> tuple[BranchType | None, str]:
    """The first instruction's type of branch, and its text."""
    instruction = operands.decode(code, address)
    return branch_type(instruction), str(instruction)

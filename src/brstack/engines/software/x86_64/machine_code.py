"""Machine code that the supervisor writes into a process, or has to recognise there."""

import struct

from iced_x86 import Decoder

from brstack.arch.x86_64 import branch_type
from brstack.engines.software.cache.source import BYTES_AFTER, BYTES_BEFORE
from brstack.engines.software.x86_64 import operands, syscalls
from brstack.engines.software.x86_64.registers import Registers
from brstack.model.branch import BranchType
from brstack.model.counts import BRANCHES

STUB_SIZE = 80
_CHECKED_CALL_SIZE, _RESUME_SIZE, _OWN_BASE_SIZE = 42, 74, 15
LARGEST_STUB = 3 * _CHECKED_CALL_SIZE + 2 * _RESUME_SIZE + _OWN_BASE_SIZE
LONGEST_INSTRUCTION = 15
# Of those that one counter counts.
LONGEST_RANGE = BYTES_BEFORE + BYTES_AFTER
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
    return syscalls.INSTRUCTION + _resume(resumed)


def mapping_stub(
    calls: list[tuple[int, int, int]], native: Registers, entering: Registers
) -> bytes:
    """Attaches segments and goes on as `entering`; or, if one fails, as `native`."""
    code = b""
    for done, (segment, address, flags) in enumerate(calls, 1):
        # mov eax, SHMAT; mov edi, segment; movabs rsi, address; mov edx, flags
        code += struct.pack(
            "<BIBIHQBI", 0xB8, syscalls.SHMAT, 0xBF, segment, 0xBE48, address, 0xBA, flags
        )
        code += syscalls.INSTRUCTION
        # Without flags: not rax; lea rcx, [rax+rsi+1]; jrcxz over; jmp failed
        failed = (len(calls) - done) * _CHECKED_CALL_SIZE + _RESUME_SIZE
        code += b"\x48\xf7\xd0\x48\x8d\x4c\x30\x01\xe3\x05" + struct.pack("<Bi", 0xE9, failed)
    # movabs rax, base; wrgsbase rax
    own_base = struct.pack("<HQ", _MOVABS["rax"], native.gs_base) + b"\xf3\x48\x0f\xae\xd8"
    return code + _resume(entering) + own_base + _resume(native)


def _resume(registers: Registers) -> bytes:
    moves = (
        struct.pack("<HQ", op, getattr(registers, name) % 2**64) for name, op in _MOVABS.items()
    )
    return b"".join(moves) + _JUMP_TO_NEXT_WORD + struct.pack("<Q", registers.pc)


def has_shadow_stack(status: dict[str, str]) -> bool:
    return "shstk" in status.get(FEATURES_FIELD, "")


def measure(code: bytes, size: int) -> tuple[int, int, int]:
    """The bytes, instructions and branches of the instructions that start within `size` bytes."""
    decoder, instructions, branches = Decoder(64, code), 0, 0
    while decoder.position < size and decoder.can_decode:
        instructions += 1
        branches += branch_type(decoder.decode()) in BRANCHES
    return decoder.position, instructions, branches


def identify(code: bytes, address: int) -> tuple[BranchType | None, str]:
    """The first instruction's type of branch, and its text."""
    instruction = operands.decode(code, address)
    return branch_type(instruction), str(instruction)

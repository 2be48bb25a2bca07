"""The few instructions that the workloads need, for each processor.

Nothing here comes from `arch`, because the workloads are there to check it.
"""

import struct
from abc import ABC, abstractmethod
from enum import IntEnum
from typing import ClassVar, Literal, NamedTuple

from brstack.arch.processors import Processor

# `taken` and `not_taken` are conditional, and `loop` counts down and branches until zero.
Direct = Literal["jump", "call", "taken", "not_taken", "loop"]


class Register(IntEnum):
    """An index into an encoder's `registers`. The last four are a system call's."""

    COUNTER = 0
    POINTER = 1
    NUMBER = 2
    FIRST = 3
    SECOND = 4
    THIRD = 5


class MachineCode(NamedTuple):
    """Some instructions. If one branches or traps, it is `last`."""

    before: bytes
    last: bytes = b""


class InstructionEncoder(ABC):
    """`plain` holds the instructions with no operand but the pointer register."""

    registers: tuple[int, ...]
    plain: ClassVar[dict[str, tuple[int, ...]]]

    def __init__(self, target: Processor) -> None:
        self._order = target.order

    @abstractmethod
    def load(self, register: Register, value: int) -> bytes:
        """Takes a value below 2^31 - 2^11."""

    @abstractmethod
    def direct(self, kind: Direct, distance: int) -> MachineCode:
        """`distance` is from the branch instruction to its target."""

    def simple(self, name: str) -> MachineCode:
        return self._words(*self.plain[name])

    def _words(self, *words: int) -> MachineCode:
        code = struct.pack(f"{self._order}{len(words)}I", *words)
        return MachineCode(code[:-4], code[-4:])


class _X86(InstructionEncoder):
    registers = 3, 5, 0, 7, 6, 2
    plain: ClassVar = {
        "nop": (0x90,),
        "save_link": (0x90,),
        "restore_link": (0x90,),
        "return": (0xC3,),
        "indirect_call": (0xFF, 0xD5),  # call rbp
        "indirect_jump": (0xFF, 0xE5),  # jmp rbp
        "system_call": (0x0F, 0x05),
        "store": (0x89, 0x45, 0x00),  # mov [rbp], eax
    }

    def load(self, register: Register, value: int) -> bytes:
        return struct.pack("<BI", 0xB8 + self.registers[register], value)

    def direct(self, kind: Direct, distance: int) -> MachineCode:
        before, opcode = {
            "jump": (b"", b"\xe9"),
            "call": (b"", b"\xe8"),
            "taken": (b"\x31\xc0\x90", b"\x0f\x84"),  # xor eax, eax; nop; je
            "not_taken": (b"\x31\xc0\x90", b"\x0f\x85"),  # xor eax, eax; nop; jne
            "loop": (b"\xff\xcb\x90", b"\x0f\x85"),  # dec ebx; nop; jne
        }[kind]
        # The nop keeps the processor from fusing the pair, which would blur the branch's address.
        return MachineCode(before, opcode + struct.pack("<i", distance - len(opcode) - 4))

    def simple(self, name: str) -> MachineCode:
        return MachineCode(b"", bytes(self.plain[name]))


class _Arm64(InstructionEncoder):
    registers = 19, 9, 8, 0, 1, 2
    plain: ClassVar = {
        "nop": (0xD503201F,),
        "save_link": (0xAA1E03F4,),  # mov x20, x30
        "restore_link": (0xAA1403FE,),  # mov x30, x20
        "return": (0xD65F03C0,),
        "indirect_call": (0xD63F0120,),  # blr x9
        "indirect_jump": (0xD61F0120,),  # br x9
        "system_call": (0xD4000001,),
        "store": (0xF900013F,),  # str xzr, [x9]
        "trap": (0xD5380600,),  # mrs x0, ID_AA64ISAR0_EL1
    }

    def load(self, register: Register, value: int) -> bytes:
        number, (high, low) = self.registers[register], divmod(value, 1 << 16)
        # movz; movk
        return b"".join(
            self._words(0xD2800000 | low << 5 | number, 0xF2A00000 | high << 5 | number)
        )

    def direct(self, kind: Direct, distance: int) -> MachineCode:
        far, near = distance >> 2 & 0x3FFFFFF, (distance >> 2 & 0x7FFFF) << 5
        words = {
            "jump": (0x14000000 | far,),
            "call": (0x94000000 | far,),
            "taken": (0xB400001F | near,),  # cbz xzr
            "not_taken": (0xB500001F | near,),  # cbnz xzr
            "loop": (0xF1000673, 0x54000001 | near),  # subs x19, x19, 1; b.ne
        }
        return self._words(*words[kind])


_EQUAL, _TO_COUNTER, _TO_LINK = 0x7C200000, 0x7D8903A6, 0x7D8803A6  # cmpd r0, r0; mtctr, mtlr r12


class PowerEncoder(InstructionEncoder):
    registers = 30, 12, 0, 3, 4, 5
    plain: ClassVar = {
        "nop": (0x60000000,),
        "save_link": (0x7FE802A6,),  # mflr r31
        "restore_link": (0x7FE803A6,),  # mtlr r31
        "return": (0x4E800020,),
        "indirect_call": (_TO_COUNTER, 0x4E800421),
        "indirect_jump": (_TO_COUNTER, 0x4E800420),
        "system_call": (0x44000002,),
        "store": (0x900C0000,),  # stw r0, 0(r12)
        "trap": (0x7C7F42A6,),  # mfpvr r3
        "bcctrl": (_TO_COUNTER, _EQUAL, 0x4D820421),
        "bclrl": (_TO_LINK, _EQUAL, 0x4D820021),
        "bclr": (_EQUAL, 0x4D820020),
    }

    def load(self, register: Register, value: int) -> bytes:
        number, (high, low) = self.registers[register], divmod(value, 1 << 16)
        lis, ori = 0x3C000000 | number << 21 | high, 0x60000000 | number << 21 | number << 16 | low
        return b"".join(self._words(lis, ori))

    def direct(self, kind: Direct, distance: int) -> MachineCode:
        far, near = distance & 0x3FFFFFC, distance & 0xFFFC
        words = {
            "jump": (0x48000000 | far,),
            "call": (0x48000001 | far,),
            "taken": (_EQUAL, 0x41820000 | near),  # beq
            "not_taken": (_EQUAL, 0x40820000 | near),  # bne
            "loop": (0x37DEFFFF, 0x40820000 | near),  # addic. r30, r30, -1; bne
        }
        return self._words(*words[kind])

    def bcl(self, distance: int) -> MachineCode:
        return self._words(_EQUAL, 0x41820001 | distance & 0xFFFC)


class _RiscV(InstructionEncoder):
    registers = 9, 6, 17, 10, 11, 12
    plain: ClassVar = {
        "nop": (0x00000013,),
        "save_link": (0x00008913,),  # mv s2, ra
        "restore_link": (0x00090093,),  # mv ra, s2
        "return": (0x00008067,),
        "indirect_call": (0x000300E7,),  # jalr t1
        "indirect_jump": (0x00030067,),  # jr t1
        "system_call": (0x00000073,),
        "store": (0x00032023,),  # sw zero, 0(t1)
    }

    def load(self, register: Register, value: int) -> bytes:
        number = self.registers[register]
        lui = value + 0x800 & 0xFFFFF000 | number << 7 | 0x37
        return b"".join(self._words(lui, (value & 0xFFF) << 20 | number << 15 | number << 7 | 0x13))

    def direct(self, kind: Direct, distance: int) -> MachineCode:
        def bits(low: int, count: int, place: int) -> int:
            return (distance >> low & (1 << count) - 1) << place

        far = bits(20, 1, 31) | bits(1, 10, 21) | bits(11, 1, 20) | bits(12, 8, 12)
        near = bits(12, 1, 31) | bits(5, 6, 25) | bits(1, 4, 8) | bits(11, 1, 7)
        words = {
            "jump": (0x6F | far,),
            "call": (0xEF | far,),
            "taken": (0x0063 | near,),  # beq zero, zero
            "not_taken": (0x1063 | near,),  # bne zero, zero
            "loop": (0xFFF48493, 0x49063 | near),  # addi s1, s1, -1; bnez s1
        }
        return self._words(*words[kind])


def encoder_for(target: Processor) -> InstructionEncoder:
    kinds: dict[str, type[InstructionEncoder]] = {
        "x86_64": _X86,
        "aarch64": _Arm64,
        "riscv64": _RiscV,
    }
    return kinds.get(target.machine, PowerEncoder)(target)

"""RISC-V's branches. Calls and returns are jumps that name a link register, as the manual hints."""

from functools import cached_property
from typing import TYPE_CHECKING

from brstack.arch.instruction import Instruction
from brstack.arch.processors import Processor
from brstack.model.branch import BranchType
from brstack.model.filters import kinds_of

if TYPE_CHECKING:
    import capstone

_BRANCH, _JALR, _JAL = 0x63, 0x67, 0x6F
_LINK_REGISTERS = (1, 5)
_SYSTEM = {0x00000073: BranchType.SYSCALL, 0x10200073: BranchType.ERET, 0x30200073: BranchType.ERET}

# For each bit of an offset, from bit 1 up to the sign, the bit of the instruction that holds it.
_BRANCH_BITS = (8, 9, 10, 11, *range(25, 31), 7, 31)
_JAL_BITS = (*range(21, 31), 20, *range(12, 20), 31)
_SHORT_BRANCH_BITS = (3, 4, 10, 11, 2, 5, 6, 12)
_SHORT_JUMP_BITS = (3, 4, 5, 11, 2, 7, 6, 9, 10, 8, 12)


class RiscV64:
    """Decodes 64-bit RISC-V instructions, compressed ones included."""

    longest_instruction = 4

    def __init__(self, processor: Processor) -> None:
        """There is only one kind."""

    def decode(self, code: bytes, address: int) -> Instruction | None:
        size = 4 if code and code[0] & 3 == 3 else 2
        if len(code) < size:
            return None
        word = int.from_bytes(code[:size], "little")
        found, offset_bits = _classify(word) if size == 4 else _classify_compressed(word)
        if found is None:
            return Instruction(size)
        target = (address + _offset(word, offset_bits)) % 2**64 if offset_bits else None
        return Instruction(size, found, kinds_of(found), target)

    def text(self, code: bytes, address: int) -> str:
        instruction = self.decode(code, address)
        for _, _, mnemonic, operands in self._disassembler.disasm_lite(code[:4], address, 1):
            if instruction and instruction.target is not None:
                # capstone prints the offset.
                registers, comma, _ = operands.rpartition(", ")
                return f"{mnemonic} {registers}{comma}{instruction.target:#x}"
            return f"{mnemonic} {operands}".rstrip()
        return "(bad)"

    @cached_property
    def _disassembler(self) -> "capstone.Cs":
        import capstone

        mode = capstone.CS_MODE_RISCV64 | capstone.CS_MODE_RISCVC
        return capstone.Cs(capstone.CS_ARCH_RISCV, mode)


def _classify(word: int) -> tuple[BranchType | None, tuple[int, ...]]:
    opcode, destination = word & 0x7F, word >> 7 & 31
    if opcode == _BRANCH:
        return BranchType.COND, _BRANCH_BITS
    if opcode == _JAL:
        return BranchType.CALL if destination in _LINK_REGISTERS else BranchType.UNCOND, _JAL_BITS
    if opcode == _JALR:
        return _register_jump(destination, word >> 15 & 31), ()
    return _SYSTEM.get(word), ()


def _classify_compressed(word: int) -> tuple[BranchType | None, tuple[int, ...]]:
    if word & 0xE003 == 0xA001:  # c.j
        return BranchType.UNCOND, _SHORT_JUMP_BITS
    if word & 0xC003 == 0xC001:  # c.beqz, c.bnez
        return BranchType.COND, _SHORT_BRANCH_BITS
    if word & 0xE07F == 0x8002 and word >> 7 & 31:  # c.jr, c.jalr
        return _register_jump(word >> 12 & 1, word >> 7 & 31), ()
    return None, ()


def _register_jump(destination: int, source: int) -> BranchType:
    if destination in _LINK_REGISTERS:
        return BranchType.IND_CALL
    return BranchType.RET if source in _LINK_REGISTERS else BranchType.IND


def _offset(word: int, bits: tuple[int, ...]) -> int:
    offset = sum((word >> bit & 1) << place for place, bit in enumerate(bits, 1))
    return offset - (offset >> len(bits) << len(bits) + 1)

"""Adds the lengths and branches of Intel's APX instructions to x86-64, since iced-x86 lacks them.

APX has two encodings: older instructions after a REX2 prefix, and new uses of the EVEX prefix.
Their operands are not disassembled.
"""

from brstack.arch.instruction import Instruction
from brstack.arch.x86_64 import X86
from brstack.model.branch import BranchType
from brstack.model.filters import kinds_of

_PREFIXES = b"\x26\x2e\x36\x3e\x64\x65\x66\x67\xf0\xf2\xf3"
_REX2, _EVEX, _JMPABS = 0xD5, 0x62, 0xA1
# By opcode map, the rows of 16 opcodes that may not follow REX2.
_RESERVED_ROWS = ((0x4, 0x7, 0xA, 0xE), (0x3, 0x8))
# By EVEX opcode map, the opcodes that end with an immediate byte.
_WITH_BYTE = {
    1: b"\x70\x71\x72\x73\xc2\xc4\xc5\xc6",
    3: bytes(range(256)),
    4: b"\x24\x2c\x6b\x80\x83\xc0\xc1",
}


class X86WithApx(X86):
    """Decodes 64-bit code, and tries APX wherever iced-x86 finds no instruction."""

    def decode(self, code: bytes, address: int) -> Instruction | None:
        return super().decode(code, address) or self._decode_apx(code, address)

    def leading(self, code: bytes, address: int) -> tuple[bytearray, Instruction | None]:
        sizes, last = super().leading(code, address)
        return sizes, last or self._decode_apx(code[sum(sizes) :], address + sum(sizes))

    def text(self, code: bytes, address: int) -> str:
        text = super().text(code, address)
        return "(APX instruction)" if text == "(bad)" and self._decode_apx(code, address) else text

    def _decode_apx(self, code: bytes, address: int) -> Instruction | None:
        code = code[: self.longest_instruction]
        rest = code.lstrip(_PREFIXES)
        prefixes, found = code[: len(code) - len(rest)], None
        if len(rest) >= 3 and rest[0] == _REX2:
            found = self._after_rex2(prefixes, rest[1], rest[2:], address)
        elif len(rest) >= 6 and rest[0] == _EVEX and rest[1] & 7:
            found = Instruction(len(prefixes) + _evex_size(rest))
        return found if found and found.size <= len(code) else None

    def _after_rex2(
        self, prefixes: bytes, payload: int, rest: bytes, address: int
    ) -> Instruction | None:
        """It has the length and the effect on control flow of its twin with a plain REX prefix."""
        opcode_map, opcode = payload >> 7, rest[0]
        if not payload & 0x88 and opcode == _JMPABS:
            # Its target is in the code, but Intel PT reports it as an indirect branch's.
            return Instruction(len(prefixes) + 11, BranchType.IND, kinds_of(BranchType.IND))
        is_prefix = not opcode_map and opcode in b"\x0f\x62\xc4\xc5" + _PREFIXES
        if is_prefix or opcode >> 4 in _RESERVED_ROWS[opcode_map]:
            return None
        escape = b"\x0f" * opcode_map
        twin = super().decode(prefixes + bytes([0x40 | payload & 15]) + escape + rest, address)
        return twin and twin._replace(size=twin.size + 1 - len(escape))


def _evex_size(code: bytes) -> int:
    """Four bytes of prefix, an opcode, a ModRM byte with its address, and any immediate."""
    opcode_map, opcode, mode, base = code[1] & 7, code[4], code[5] >> 6, code[5] & 7
    has_sib = mode != 3 and base == 4
    if has_sib and len(code) > 6:
        base = code[6] & 7
    size = 6 + has_sib + (4 * (base == 5), 1, 4, 0)[mode]
    is_test = opcode_map == 4 and code[5] >> 3 & 7 < 2
    if opcode in _WITH_BYTE.get(opcode_map, b"") or (is_test and opcode == 0xF6):
        return size + 1
    if (opcode_map == 4 and opcode in (0x69, 0x81)) or (is_test and opcode == 0xF7):
        is_16_bit = code[2] & 0x83 == 1
        return size + (2 if is_16_bit else 4)
    return size + 4 * (opcode_map == 7)

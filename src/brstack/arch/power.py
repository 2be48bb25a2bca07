"""64-bit POWER's branches. One instruction can be of several kinds: `bcl` is a conditional call."""

from typing import TYPE_CHECKING

from brstack.arch.fixed_width import FixedWidth
from brstack.arch.instruction import Instruction, displaced
from brstack.model.branch import BranchType
from brstack.model.filters import BranchFilter, kinds_of

if TYPE_CHECKING:
    import capstone

# Primary opcodes.
_PREFIX, _BC, _SC, _B, _XL_FORM = 1, 16, 17, 18, 19
# Extended opcodes of the XL form.
_BCLR, _BCCTR, _BCTAR = 16, 528, 560
_RFID, _RFSCV, _RFEBB, _HRFID, _URFID = 18, 82, 146, 274, 306

_LINK, _ABSOLUTE = 1, 2
# The bits of the BO field that say to ignore the condition register and the counter.
_ALWAYS = 0b10100 << 21


class Power(FixedWidth):
    """Decodes 64-bit POWER instructions, of either byte order."""

    longest_instruction = 8

    def _decode_word(self, word: int, address: int) -> Instruction:
        opcode = word >> 26
        origin = 0 if word & _ABSOLUTE else address
        if opcode == _B:
            plain = BranchType.CALL if word & _LINK else BranchType.UNCOND
            return _branch(plain, target=displaced(origin, word >> 2, 24))
        if opcode == _BC:
            plain = BranchType.CALL if word & _LINK else BranchType.UNCOND
            return _branch(plain, _is_conditional(word), displaced(origin, word >> 2, 14))
        if opcode == _SC and word & 3:
            return _branch(BranchType.SYSCALL)
        if opcode == _XL_FORM:
            return _register_branch(word)
        return Instruction(8 if opcode == _PREFIX else 4)

    def _make_disassembler(self) -> "capstone.Cs":
        import capstone

        big = self.byte_order == "big"
        order = capstone.CS_MODE_BIG_ENDIAN if big else capstone.CS_MODE_LITTLE_ENDIAN
        return capstone.Cs(capstone.CS_ARCH_PPC, capstone.CS_MODE_64 | order)


def _is_conditional(word: int) -> bool:
    return word & _ALWAYS != _ALWAYS


def _register_branch(word: int) -> Instruction:
    extended = word >> 1 & 0x3FF
    if extended in (_BCLR, _BCCTR, _BCTAR):
        unlinked = BranchType.RET if extended == _BCLR else BranchType.IND
        return _branch(BranchType.IND_CALL if word & _LINK else unlinked, _is_conditional(word))
    if extended in (_RFID, _RFEBB, _HRFID, _URFID):
        return _branch(BranchType.ERET)
    return _branch(BranchType.SYSRET) if extended == _RFSCV else Instruction(4)


_CONDITIONAL = {
    BranchType.UNCOND: BranchType.COND,
    BranchType.IND: BranchType.COND,
    BranchType.CALL: BranchType.COND_CALL,
    BranchType.IND_CALL: BranchType.COND_CALL,
    BranchType.RET: BranchType.COND_RET,
}


def _branch(plain: BranchType, conditional: bool = False, target: int | None = None) -> Instruction:
    if conditional:
        return Instruction(4, _CONDITIONAL[plain], kinds_of(plain) | BranchFilter.COND, target)
    return Instruction(4, plain, kinds_of(plain), target)

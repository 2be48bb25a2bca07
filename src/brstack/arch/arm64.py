"""arm64's branches, typed as the kernel's BRBE driver types them."""

from typing import TYPE_CHECKING, NamedTuple

from brstack.arch.fixed_width import FixedWidth
from brstack.arch.instruction import Instruction, displaced
from brstack.model.branch import BranchType
from brstack.model.filters import kinds_of

if TYPE_CHECKING:
    import capstone


class _Encoding(NamedTuple):
    mask: int
    value: int
    type: BranchType
    offset_shift: int = 0
    offset_bits: int = 0


_ENCODINGS = (
    _Encoding(0xFC000000, 0x14000000, BranchType.UNCOND, 0, 26),  # b
    _Encoding(0xFC000000, 0x94000000, BranchType.CALL, 0, 26),  # bl
    _Encoding(0xFF000000, 0x54000000, BranchType.COND, 5, 19),  # b.cond, bc.cond
    _Encoding(0x7E000000, 0x34000000, BranchType.COND, 5, 19),  # cbz, cbnz
    _Encoding(0x7E000000, 0x36000000, BranchType.COND, 5, 14),  # tbz, tbnz
    _Encoding(0x7E000000, 0x74000000, BranchType.COND, 5, 9),  # cb<cc>, cbb<cc>, cbh<cc>
    # The next four include their forms with pointer authentication.
    _Encoding(0xFEFFF000, 0xD61F0000, BranchType.IND),  # br
    _Encoding(0xFEFFF000, 0xD63F0000, BranchType.IND_CALL),  # blr
    _Encoding(0xFFFFF000, 0xD65F0000, BranchType.RET),  # ret
    _Encoding(0xFFFFF000, 0xD69F0000, BranchType.ERET),  # eret
    _Encoding(0xFFC0001F, 0x5500001F, BranchType.RET),  # retaasppc, retabsppc
    _Encoding(0xFFE0001C, 0xD4000000, BranchType.SYSCALL),  # svc, hvc, smc
)


class Arm64(FixedWidth):
    """Decodes arm64 instructions."""

    def _decode_word(self, word: int, address: int) -> Instruction:
        for mask, value, found, shift, bits in _ENCODINGS:
            if word & mask == value:
                target = displaced(address, word >> shift, bits) if bits else None
                return Instruction(4, found, kinds_of(found), target)
        return Instruction(4)

    def _make_disassembler(self) -> "capstone.Cs":
        import capstone

        return capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_LITTLE_ENDIAN)

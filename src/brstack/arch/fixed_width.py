"""What processors with four-byte instructions share."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from brstack.arch.instruction import Instruction
from brstack.arch.processors import Processor
from brstack.util.libraries import needs_library

if TYPE_CHECKING:
    import capstone


class FixedWidth(ABC):
    """The base of the decoders whose instructions are all four bytes long.

    Branches come from the opcode bits. capstone, slow to import, gives only the text.
    """

    longest_instruction = 4

    def __init__(self, processor: Processor) -> None:
        self.byte_order: Literal["little", "big"] = "little" if processor.order == "<" else "big"

    def decode(self, code: bytes, address: int) -> Instruction | None:
        if len(code) < 4:
            return None
        return self._decode_word(int.from_bytes(code[:4], self.byte_order), address)

    def text(self, code: bytes, address: int) -> str:
        for _, _, mnemonic, operands in self._disassembler.disasm_lite(code[:4], address):
            return f"{mnemonic} {operands}".rstrip()
        return "(bad)"

    @cached_property
    def _disassembler(self) -> "capstone.Cs":
        with needs_library("capstone", "disassembly"):
            return self._make_disassembler()

    @abstractmethod
    def _decode_word(self, word: int, address: int) -> Instruction: ...

    @abstractmethod
    def _make_disassembler(self) -> "capstone.Cs": ...

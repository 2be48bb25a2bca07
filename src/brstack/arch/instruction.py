"""The interface that every processor's module offers."""

from typing import NamedTuple, Protocol

from brstack.model.branch import BranchType
from brstack.model.filters import BranchFilter

NO_KINDS = BranchFilter(0)


class Instruction(NamedTuple):
    """What one machine instruction does to the flow of control.

    `type` is None unless this is a branch, and `target` unless it is a direct one.

    `kinds` holds every filter kind that selects it, which may be more than its type implies.
    `is_far` marks x86's transfers to another segment, privilege level or virtual machine.
    """

    size: int
    type: BranchType | None = None
    kinds: BranchFilter = NO_KINDS
    target: int | None = None
    is_far: bool = False


class InstructionDecoder(Protocol):
    """Reads one processor's machine code.

    Both methods read the instruction at the start of `code`, which lies at `address`.
    """

    longest_instruction: int

    def decode(self, code: bytes, address: int) -> Instruction | None:
        """None if the bytes are too few, or are known to be no instruction."""

    def text(self, code: bytes, address: int) -> str:
        """The instruction in assembly language, or `(bad)`."""


def displaced(address: int, field: int, bits: int) -> int:
    """`address` plus a signed count of four-byte words, held in the low bits of `field`."""
    sign = 1 << bits - 1
    return (address + 4 * ((field & sign - 1) - (field & sign))) % 2**64

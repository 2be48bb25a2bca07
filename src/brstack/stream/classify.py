"""What kind of branch an entry is, from its saved type or from the code at its source."""

from array import array
from functools import cached_property, lru_cache

from brstack.arch.instruction import Processor
from brstack.arch.processors import processor
from brstack.model.branch import NEW_TYPE_SHIFT, TYPE_SHIFT, Branch
from brstack.model.filters import BranchFilter, kinds_of
from brstack.symbols.spaces import AddressSpaces

# An answer holds filter kinds in these bits, and above them a type as in a flag word.
KINDS_MASK = (1 << TYPE_SHIFT) - 1
# The answer for readable code that is no branch. This bit is not a kind, so no filter wants it.
NOT_A_BRANCH = int(BranchFilter.SAVE_TYPE)


def kernel_start(machine: str) -> int:
    """The lowest kernel address."""
    is_32_bit = machine in ("i386", "i486", "i586", "i686") or machine.startswith("armv")
    return 0xC0000000 if is_32_bit else 1 << 63


def saved_kinds() -> bytes:
    """A word of kinds for each `type | new_type << 4`; 0 where the type is unknown."""
    flag_words = ((n & 15) << TYPE_SHIFT | n >> 4 << NEW_TYPE_SHIFT for n in range(256))
    types = (Branch(0, 0, flags).type for flags in flag_words)
    return array("Q", (kinds_of(found) if found else 0 for found in types)).tobytes()


class Classifier:
    def __init__(self, spaces: AddressSpaces, machine: str) -> None:
        self._spaces = spaces
        self._machine = machine
        # By the bytes, so that the many processes of one program decode it only once.
        self._decode = lru_cache(1 << 18)(self._decode_anew)

    @property
    def obstacle(self) -> str:
        """Why there may be no answer."""
        if self._processor is None:
            return f"brstack cannot decode {self._machine or 'this processor'}'s instructions"
        return "their code could not be read (is the same build of each binary here?)"

    def classify(self, pid: int, address: int) -> int:
        """The answer for the instruction at an address, or 0 if it cannot be read."""
        if self._processor is None:
            return 0
        code = self._spaces.of(pid).code(address, self._processor.longest_instruction)
        return self._decode(code)

    @cached_property
    def _processor(self) -> Processor | None:
        return processor(self._machine)

    def _decode_anew(self, code: bytes) -> int:
        instruction = self._processor.decode(code, 0) if self._processor else None
        if instruction is None:
            return 0
        if instruction.type is None:
            return NOT_A_BRANCH
        return int(instruction.kinds) | instruction.type.flags

"""What kind of branch an entry is, from its saved type or from the code at its source."""

from array import array

from brstack.model.branch import NEW_TYPE_SHIFT, TYPE_SHIFT, Branch
from brstack.model.filters import BranchFilter, kinds_of
from brstack.symbols.space import Space

# An answer holds filter kinds in these bits, and above them a type as in a flag word.
KINDS_MASK = (1 << TYPE_SHIFT) - 1
# The answer for readable code that is no branch. This bit is not a kind, so no filter wants it.
NOT_A_BRANCH = int(BranchFilter.SAVE_TYPE)


def saved_kinds() -> bytes:
    """A word of kinds for each `type | new_type << 4`; 0 where the type is unknown."""
    flag_words = ((n & 15) << TYPE_SHIFT | n >> 4 << NEW_TYPE_SHIFT for n in range(256))
    types = (Branch(0, 0, flags).type for flags in flag_words)
    return array("Q", (kinds_of(found) if found else 0 for found in types)).tobytes()


def kinds_from_code(space: Space, address: int, machine: str) -> int:
    """The answer for the instruction at an address, or 0 if it cannot be read."""
    region = space.find(address)
    instruction = region.image.instruction(region.file_offset(address), machine) if region else None
    if instruction is None:
        return 0
    if instruction.type is None:
        return NOT_A_BRANCH
    return int(instruction.kinds) | instruction.type.flags

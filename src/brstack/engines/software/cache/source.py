"""What the translator needs to know about a program's code."""

from enum import IntEnum
from typing import NamedTuple, Protocol

from brstack.engines.software.cache import layout

# In code that can change, a block is never longer than this.
LONGEST_BLOCK = 512
# One translation keeps to so many bytes around the address that was asked for.
BYTES_BEFORE, BYTES_AFTER = 2048, 6144


class Placement(IntEnum):
    """What stays the same about a module's address, in all the processes that share it."""

    NOTHING = 0
    ADDRESS = 1
    DISTANCE = 2  # from the cache


class Module(NamedTuple):
    """Code that is translated as a unit, as one process has it.

    A shared one is a file's executable segment. A private one is all else that the process runs.
    """

    number: int
    bias: int
    placement: Placement
    is_private: bool
    # What to add to a place to get its address.
    origin: int

    @classmethod
    def at(cls, number: int, bias: int, placement: Placement, is_private: bool = False) -> "Module":
        origin = bias - layout.HEADROOM - (number << layout.MODULE_SHIFT)
        return cls(number, bias, placement, is_private, origin % 2**64)

    def place_of(self, address: int) -> int:
        return (address - self.origin) % 2**64


class Witness(NamedTuple):
    """Four bytes that are there only while the same library is: the start of its build id."""

    address: int
    value: int


class Source(NamedTuple):
    """A copy of the code from `start` on."""

    start: int
    code: bytes
    module: Module
    # Branches to addresses outside this range leave the module.
    lowest: int
    highest: int
    # The code can change without notice, so its blocks compare it each time they run.
    volatile: bool = False
    witness: Witness | None = None
    # A trace must carry this code, since no file holds it.
    is_unfiled: bool = False


class ProgramCode(Protocol):
    # Its threads stay in the cache, as opposed to visiting it in bursts.
    is_watched: bool

    def keep_code(self, address: int, code: bytes) -> None: ...

    def arms_critical_section(self, address: int, operand: int) -> bool:
        """Whether the instruction at `address` takes the address of an rseq descriptor."""

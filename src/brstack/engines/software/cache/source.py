"""What the translator needs to know about a program's code."""

from typing import NamedTuple, Protocol

from iced_x86 import Decoder

# A block is never longer than this, so a source needs only so much beyond its end.
LONGEST_BLOCK = 512


class Witness(NamedTuple):
    """Eight bytes that are there only while the same library is: the start of its build id."""

    address: int
    value: int


class Source(NamedTuple):
    """A copy of the code from `start` on, for blocks that begin before `end`."""

    start: int
    end: int
    code: bytes
    decoder: Decoder
    # The code can change without notice, so its blocks compare it each time they run.
    volatile: bool
    witness: Witness | None
    # A trace must carry this code, since no file holds it.
    is_unfiled: bool


NO_SOURCE = Source(0, 0, b"", Decoder(64, b""), False, None, False)


class Program(Protocol):
    # Its threads stay in the cache, as opposed to visiting it in bursts.
    is_watched: bool

    def source(self, address: int) -> Source | None: ...

    def keep_code(self, address: int, code: bytes) -> None: ...

    def arms_critical_section(self, address: int, operand: int) -> bool:
        """Whether the instruction at `address` takes the address of an rseq descriptor."""

"""Says where the program's own state is while a thread runs one instruction of the cache."""

from enum import Enum, auto
from typing import NamedTuple

from brstack.engines.software.cache import layout

_SAVABLE = ("rax", "rcx", "rdx", "rsi", "rdi", "rbp", "r8", "r9", "r10", "r11")
# The cache has these for itself: r11 is the position in the log, and r10 is scratch.
STOLEN = frozenset({"r10", "r11"})
# An indirect branch needs rcx too.
SPILLED = STOLEN | {"rcx"}


def saved_slot(register: str) -> int:
    return layout.SAVED_REGISTERS + 8 * _SAVABLE.index(register)


class Pc(Enum):
    PIECE = auto()  # the address that the translator noted for this piece of code
    COPIED = auto()  # the same, plus the distance into the piece
    SITE = auto()  # the branch whose number has just been written to the log
    R10 = auto()
    RCX = auto()
    STUB = auto()
    SLOT = auto()
    NEXT_SLOT = auto()


class Log(Enum):
    R11 = auto()
    SLOT = auto()
    PUBLISHED = auto()  # or counted


class Flags(Enum):
    LIVE = auto()
    AX = auto()
    SLOT = auto()


class Fixup(Enum):
    """Something more to put right."""

    NOTHING = auto()
    RETURN_ADDRESS = auto()  # the word just below the stack holds a landing's address
    SIGNAL_FRAME = auto()  # the frame's rip may point at our routine
    EVICTED = auto()  # the ring holds a pair's count, just beyond its head
    SYSCALL = auto()  # the program's system call has just returned, or awaits a restart
    TRANSFER_AHEAD = auto()
    TRANSFER_RETURNED = auto()
    TRANSFER_SUMMED = auto()


class State(NamedTuple):
    pc: Pc = Pc.PIECE
    advance: int = 0
    # The registers whose values are in their slots.
    saved: frozenset[str] = STOLEN
    log: Log = Log.R11
    # The entries that r11 has yet to move past: 1 once a branch has been taken and written.
    pending: int = 0
    # The thread is on its way to or from a routine, and r11 has moved past its last branch.
    has_left_block: bool = False
    stack: int = 0
    flags: Flags = Flags.LIVE
    # A fault here is one that the program would have had alone.
    may_fault: bool = False
    fixup: Fixup = Fixup.NOTHING

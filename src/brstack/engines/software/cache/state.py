"""Says where the program's own state is while a thread runs one instruction of the cache."""

from enum import Enum, auto
from typing import NamedTuple


class Pc(Enum):
    PIECE = auto()  # the address that the translator noted for this piece of code
    COPIED = auto()  # the same, plus the distance into the piece
    R10 = auto()
    RCX = auto()
    STUB = auto()
    SLOT = auto()
    NEXT_SLOT = auto()


class Log(Enum):
    R11 = auto()
    SLOT = auto()
    PUBLISHED = auto()


class Flags(Enum):
    LIVE = auto()
    AX = auto()
    SLOT = auto()


class Mend(Enum):
    """Something more to put right."""

    NOTHING = auto()
    RETURN_ADDRESS = auto()  # the word just below the stack holds a landing's address
    SIGNAL_FRAME = auto()  # the frame's rip may point at our routine
    SYSCALL = auto()  # the program's system call has just returned, or awaits a restart
    TRANSFER_AHEAD = auto()
    TRANSFER_RETURNED = auto()
    TRANSFER_SUMMED = auto()


class State(NamedTuple):
    pc: Pc = Pc.PIECE
    advance: int = 0
    saved: frozenset[str] = frozenset({"r11"})
    log: Log = Log.R11
    # A branch has been taken and written to the log, but r11 has not yet moved past it.
    pending: bool = False
    stack: int = 0
    flags: Flags = Flags.LIVE
    # A fault here is one that the program would have had alone.
    may_fault: bool = False
    mend: Mend = Mend.NOTHING

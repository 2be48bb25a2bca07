"""Says where the program's own state is while a thread runs one instruction of the cache."""

from enum import Enum, auto
from typing import NamedTuple

from brstack.engines.software.cache import layout

_SAVABLE = ("rax", "rcx", "rdx", "rsi", "rdi", "rbp", "r8", "r9", "r10", "r11")
# Branches keep these just beyond the log's entry at r11, which takes a shorter instruction.
SPILLS = {"r10": layout.ENTRY_SIZE + 8, "rcx": 2 * layout.ENTRY_SIZE + 8}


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
    PUBLISHED = auto()


class Flags(Enum):
    LIVE = auto()
    AX = auto()
    SLOT = auto()


class Fixup(Enum):
    """Something more to put right."""

    NOTHING = auto()
    HALF_NOTED_CALL = auto()  # the tables of returns disagree with each other
    HALF_LOADED_ADDRESS = auto()  # the next instruction, a lea, finishes the program's own
    RETURN_ADDRESS = auto()  # the word just below the stack holds a landing's address
    SIGNAL_FRAME = auto()  # the frame's rip may point at our routine
    SYSCALL = auto()  # the program's system call has just returned, or awaits a restart
    TRANSFER_AHEAD = auto()
    TRANSFER_RETURNED = auto()
    TRANSFER_SUMMED = auto()


class State(NamedTuple):
    pc: Pc = Pc.PIECE
    advance: int = 0
    # The registers whose values are in their slots, and those that are in the log.
    saved: frozenset[str] = frozenset({"r11"})
    spilled: frozenset[str] = frozenset()
    log: Log = Log.R11
    # A branch has been taken and written to the log, but r11 has not yet moved past it.
    pending: bool = False
    stack: int = 0
    flags: Flags = Flags.LIVE
    # A fault here is one that the program would have had alone.
    may_fault: bool = False
    fixup: Fixup = Fixup.NOTHING

"""One taken branch, and the meaning of perf's flag word."""

from enum import IntEnum
from typing import NamedTuple

MISPREDICTED = 1 << 0
PREDICTED = 1 << 1
IN_TRANSACTION = 1 << 2
ABORT = 1 << 3
CYCLES_SHIFT = 4
TYPE_SHIFT = 20
SPECULATION_SHIFT = 24
NEW_TYPE_SHIFT = 26
PRIVILEGE_SHIFT = 30
TYPE_BITS = 15 << TYPE_SHIFT | 15 << NEW_TYPE_SHIFT
NOT_TAKEN = 1 << 33
# On x86-64, a branch to one of these faults, even with five levels of page tables.
NOT_ADDRESSES = range(1 << 56, 2**64 - (1 << 56))

_EXTENDED = 15


class BranchType(IntEnum):
    """perf's branch types. The extended ones follow on from the plain ones."""

    UNKNOWN = 0
    COND = 1
    UNCOND = 2
    IND = 3
    CALL = 4
    IND_CALL = 5
    RET = 6
    SYSCALL = 7
    SYSRET = 8
    COND_CALL = 9
    COND_RET = 10
    ERET = 11
    IRQ = 12
    SERROR = 13
    NO_TX = 14
    FAULT_ALGN = 15
    FAULT_DATA = 16
    FAULT_INST = 17
    ARCH_1 = 18
    ARCH_2 = 19
    ARCH_3 = 20
    ARCH_4 = 21
    ARCH_5 = 22

    @property
    def flags(self) -> int:
        """This type's bits in a flag word."""
        plain = min(self, _EXTENDED)
        return plain << TYPE_SHIFT | (self - plain) << NEW_TYPE_SHIFT


_T = BranchType
CALLS = frozenset({_T.CALL, _T.IND_CALL, _T.COND_CALL})
RETURNS = frozenset({_T.RET, _T.COND_RET})
# The same two sets for compiled loops, with a bit for each type.
CALL_MASK, RETURN_MASK = (sum(1 << each for each in kinds) for kinds in (CALLS, RETURNS))
JUMPS = frozenset({_T.COND, _T.UNCOND, _T.IND})
# These come from outside: the instruction at such a branch's source has not run.
INTERRUPTIONS = frozenset({_T.IRQ, _T.SERROR, _T.FAULT_ALGN, _T.FAULT_DATA, _T.FAULT_INST})

# What a perf built for arm64 calls the types that each architecture defines.
ARM64_NAMES = {
    BranchType.ARCH_1: "ARM64_FIQ",
    BranchType.ARCH_2: "ARM64_DEBUG_HALT",
    BranchType.ARCH_3: "ARM64_DEBUG_EXIT",
    BranchType.ARCH_4: "ARM64_DEBUG_INST",
    BranchType.ARCH_5: "ARM64_DEBUG_DATA",
}


class Speculation(IntEnum):
    """Whether a branch ran speculatively, and if so on the right path."""

    NOT_AVAILABLE = 0
    SPEC_WRONG_PATH = 1
    NON_SPEC_CORRECT_PATH = 2
    SPEC_CORRECT_PATH = 3


class Privilege(IntEnum):
    """The privilege level at a branch's target."""

    UNKNOWN = 0
    USER = 1
    KERNEL = 2
    HYPERVISOR = 3


def type_number(flags: int) -> int:
    """The type in a flag word. A future kernel's may lie beyond BranchType."""
    plain = flags >> TYPE_SHIFT & 15
    return plain + (flags >> NEW_TYPE_SHIFT & 15) if plain == _EXTENDED else plain


_TYPES = tuple(map(BranchType, range(len(BranchType))))


class Branch(NamedTuple):
    """A branch's two addresses, and its flag word exactly as it was recorded."""

    source: int
    target: int
    flags: int

    @property
    def type(self) -> BranchType:
        number = type_number(self.flags)
        return _TYPES[number] if number < len(_TYPES) else BranchType.UNKNOWN

    @property
    def mispredicted(self) -> bool:
        return bool(self.flags & MISPREDICTED)

    @property
    def predicted(self) -> bool:
        return bool(self.flags & PREDICTED)

    @property
    def in_transaction(self) -> bool:
        return bool(self.flags & IN_TRANSACTION)

    @property
    def abort(self) -> bool:
        return bool(self.flags & ABORT)

    @property
    def not_taken(self) -> bool:
        return bool(self.flags & NOT_TAKEN)

    @property
    def cycles(self) -> int:
        return self.flags >> CYCLES_SHIFT & 0xFFFF

    @property
    def speculation(self) -> Speculation:
        return Speculation(self.flags >> SPECULATION_SHIFT & 3)

    @property
    def privilege(self) -> Privilege:
        number = self.flags >> PRIVILEGE_SHIFT & 7
        return Privilege(number) if number < len(Privilege) else Privilege.UNKNOWN

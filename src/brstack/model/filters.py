"""perf's `--branch-filter` words, and the branches that they select."""

from enum import IntFlag
from functools import cache

from brstack.model.branch import BranchType
from brstack.model.errors import UsageError


class BranchFilter(IntFlag):
    """The bits of perf's branch_sample_type, named by perf's words for them."""

    U = 1 << 0
    K = 1 << 1
    HV = 1 << 2
    ANY = 1 << 3
    ANY_CALL = 1 << 4
    ANY_RET = 1 << 5
    IND_CALL = 1 << 6
    ABORT_TX = 1 << 7
    IN_TX = 1 << 8
    NO_TX = 1 << 9
    COND = 1 << 10
    STACK = 1 << 11
    IND_JMP = 1 << 12
    CALL = 1 << 13
    NO_FLAGS = 1 << 14
    NO_CYCLES = 1 << 15
    SAVE_TYPE = 1 << 16
    HW_INDEX = 1 << 17
    PRIV = 1 << 18
    COUNTER = 1 << 19

    @classmethod
    def parse(cls, text: str) -> "BranchFilter":
        """Reads a list such as `any_call,u`. One that names no kind of branch gains `any`."""
        result = cls(0)
        for word in text.split(","):
            member = cls.__members__.get(word.strip().upper())
            if member is None:
                raise UsageError(_unknown_word(word.strip()))
            result |= member
        return result if result & (KINDS | cls.STACK | cls.ABORT_TX) else result | cls.ANY

    @property
    def words(self) -> str:
        return ",".join(str(member.name).lower() for member in self)


_F = BranchFilter
LEVELS = _F.U | _F.K | _F.HV
KINDS = _F.ANY | _F.ANY_CALL | _F.ANY_RET | _F.IND_CALL | _F.COND | _F.IND_JMP | _F.CALL

_KINDS_OF_TYPE = {
    BranchType.COND: _F.COND,
    BranchType.IND: _F.IND_JMP,
    BranchType.CALL: _F.ANY_CALL | _F.CALL,
    BranchType.IND_CALL: _F.ANY_CALL | _F.IND_CALL,
    BranchType.RET: _F.ANY_RET,
    BranchType.SYSCALL: _F.ANY_CALL,
    BranchType.SYSRET: _F.ANY_RET,
    BranchType.COND_CALL: _F.ANY_CALL | _F.COND,
    BranchType.COND_RET: _F.ANY_RET | _F.COND,
    BranchType.ERET: _F.ANY_RET,
    BranchType.IRQ: _F.ANY_CALL,
    BranchType.SERROR: _F.ANY_CALL,
    BranchType.FAULT_ALGN: _F.ANY_CALL,
    BranchType.FAULT_DATA: _F.ANY_CALL,
    BranchType.FAULT_INST: _F.ANY_CALL,
}


@cache
def kinds_of(branch_type: BranchType) -> BranchFilter:
    """Every filter kind that selects a branch of this type."""
    return _F.ANY | _KINDS_OF_TYPE.get(branch_type, 0)


def keeps_every_branch(recorded: BranchFilter) -> bool:
    """Whether stacks recorded with this filter are contiguous. Decoded traces have no filter."""
    narrowed = recorded & (KINDS | _F.ABORT_TX) and _F.ANY not in recorded
    return not narrowed and not recorded & (_F.STACK | _F.IN_TX | _F.NO_TX)


def _unknown_word(word: str) -> str:
    import difflib

    known = [name.lower() for name in BranchFilter.__members__]
    nearest = difflib.get_close_matches(word.lower(), known, n=1, cutoff=0)[0]
    return f"unknown branch filter {word!r}; the nearest is {nearest!r}"

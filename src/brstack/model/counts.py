"""The event in which an engine that counts, instead of logging, gives its totals."""

from typing import NamedTuple

from brstack.model.branch import CALLS, JUMPS, RETURNS
from brstack.model.runs import Buffer

# What counts as a branch instruction. System calls and interrupts do not.
BRANCHES = CALLS | JUMPS | RETURNS

# The native 64-bit words of each row of `Counts.edges` and of `Counts.ranges`.
EDGE_WORDS = ("source", "target", "flags", "count")
RANGE_WORDS = ("start", "end", "count", "instructions", "branch_instructions")


class Counts(NamedTuple):
    """How often some branches were taken, and some code ran, by address in one process.

    The addresses are as the earlier `Mapping` events left them. A place may come many times, and
    its counts add up. So the counts of many processes may come under one that maps their binary.

    A range goes from a taken branch's target, on through the branches that were not taken, to the
    next that was: `end` is that one's address. Beside a gap, such as a thread's start or a signal,
    `start` is the first instruction that ran, and `end` the last *byte*. Counters need not tell
    which entry into some code led to which exit. Any ranges will do that give each instruction, and
    each fall-through from one to the next, its true count.

    A range's instructions are those of one pass. Its branch instructions are the jumps, calls and
    returns among them, whether taken or not.

    `pieces` are the first parts of ranges that the engine had to cut where there was no gap, as at
    a system call. Their rows are as for ranges, and end at their last byte.
    """

    pid: int
    edges: Buffer
    ranges: Buffer
    pieces: Buffer = b""


class Alias(NamedTuple):
    """From now on, `other_pid` has at `address` whatever `pid` now has from `start` up to `end`.

    This is only for `Counts`, so that an engine can give those of all processes under one made-up
    pid, once the processes are gone. A later alias replaces what it overlaps.
    """

    pid: int
    start: int
    end: int
    other_pid: int
    address: int

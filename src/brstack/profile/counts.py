"""A profile: how often each branch was taken, and how far the code then fell through.

A place in the code is a binary's number and a file offset, which a recording gives without the
binary being at hand. The build id ties each offset to one ELF address.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from brstack.model.binary import UNKNOWN, Binary
from brstack.model.branch import TYPE_BITS
from brstack.model.embedded import EmbeddedFiles
from brstack.util.rows import ALL_BITS, VALUE, Rows, Tally

# The columns of a profile's edges. An edge is a branch, together with the fall-through range from
# its target to `end`, the source of the next branch. The KEY columns tell edges apart.
SOURCE = ("source_binary", "source")
TARGET = ("target_binary", "target")
KEY = (*SOURCE, *TARGET, "end", "detail")
SUMS = ("count", "mispredicts", "cycles")
COLUMNS = (*KEY, *SUMS)

# The `end` of an edge after whose branch no range is known.
NO_END = ALL_BITS
# `detail` holds the type bits of the flag word. A report may ask for its other bits, for the
# largest kind of page boundary that the branch crossed, and for a context's number above them.
CROSSES_4K = 1 << 34
CROSSES_2M = 1 << 35
CONTEXT_SHIFT = 36

# The columns that say how much ran, in all, in the ranges that start at a place. The branch
# instructions are the jumps, calls and returns, whether taken or not.
EXECUTED = ("binary", "start", "instructions", "branch_instructions")

# By a binary's identity and a function's offset: its size, and its name as the binary has it.
FunctionNames = dict[Hashable, dict[int, tuple[int, bytes]]]


class Counting(NamedTuple):
    """What to count, and what to keep apart. The defaults give the profile that `merge` stores."""

    # Given a run's event, pid, tid and cpu: what sets its edges apart, or None to skip it.
    context_of: Callable[[int, int, int, int], Hashable] | None = None
    # The bits that each edge's `detail` keeps.
    detail_mask: int = TYPE_BITS
    # As perf's report does: count entries that were not taken too, and no ranges.
    every_entry: bool = False
    # Also count each sequence of this many edges that ran one after another.
    path_length: int = 0


class Profile(NamedTuple):
    """The counts of one or more recordings. Profiles add, and need no binaries until printed."""

    binaries: tuple[Binary, ...] = (UNKNOWN,)
    edges: Rows = Rows(COLUMNS)
    samples: int = 0
    # Every recorded entry, including those that the edges leave out.
    branches: int = 0
    # False if a filter hid branches from some run, which then gave no ranges.
    contiguous: bool = True
    # This is what guests' recordings hold of their files.
    embedded: EmbeddedFiles | None = None
    # If they were asked for: the contexts by number, and paths as rows of edge numbers and a count.
    # No file stores them.
    contexts: tuple[Hashable, ...] = ()
    paths: Rows = Rows(VALUE)
    # It is from counts or complete traces, so each number is how often that thing happened.
    is_exact: bool = False
    # It is exact, but part of the program ran unrecorded, so a number may be too low.
    is_short: bool = False
    # Only a count, or a sum of counts, has this table of EXECUTED, and these names.
    executed: Rows | None = None
    names: FunctionNames | None = None

    @property
    def instructions(self) -> int | None:
        """How many ran, if this is a count."""
        return None if self.executed is None else self.executed.total("instructions")

    def with_sources(self) -> Rows:
        """The edges whose branch has a known source. The others count only for their range."""
        return self.edges.where(self.edges[SOURCE])

    def with_ranges(self) -> Rows:
        return self.edges.where(self.edges["end"].between(0, NO_END - 1))

    def branch_counts(self) -> Rows:
        """How often each source led to each target, whatever range followed."""
        return self.with_sources()[*SOURCE, *TARGET, "count"].summing("count")

    def ranges(self) -> Rows:
        """How often the code fell through from each `start` to each `end`, which is included."""
        ranges = self.with_ranges()[*TARGET, "end", "count", "cycles"]
        return ranges.named("binary", "start", "end", "count", "cycles").summing("count", "cycles")


def were_recorded(edges: Rows) -> Rows:
    """Flags all edges but those that stand for where a trace starts: see stream/gaps.py."""
    return Rows.join(edges[SOURCE], edges["detail"].bits(0, TYPE_BITS).between(0, TYPE_BITS - 1))


class BinaryNumbers:
    """Numbers binaries from 0, giving copies of one build the same number."""

    def __init__(self) -> None:
        self.binaries = [UNKNOWN]
        self._numbers = {UNKNOWN.identity: 0}

    def __call__(self, binary: Binary) -> int:
        number = self._numbers.setdefault(binary.identity, len(self.binaries))
        if number == len(self.binaries):
            self.binaries.append(binary)
        return number

    def renumbered(self, profile: Profile) -> Profile:
        """The same profile, with the binaries numbered here."""
        numbers, edges = list(map(self, profile.binaries)), profile.edges
        executed = profile.executed
        if numbers != list(range(len(numbers))):
            edges = Rows.join(
                Rows.of(numbers).take(edges["source_binary"]),
                edges["source"],
                Rows.of(numbers).take(edges["target_binary"]),
                edges["target", "end", "detail", *SUMS],
            ).named(*COLUMNS)
            if executed is not None:
                binaries = Rows.of(numbers).take(executed["binary"])
                executed = Rows.join(binaries, executed[EXECUTED[1:]]).named(*EXECUTED)
        return profile._replace(binaries=tuple(self.binaries), edges=edges, executed=executed)


def add_names(names: FunctionNames, profile: Profile) -> None:
    for identity, functions in (profile.names or {}).items():
        names.setdefault(identity, {}).update(functions)


def sum_profiles(profiles: Iterable[Profile]) -> Profile:
    """Holds only the sum and one profile at a time."""
    numbers, tally, embedded = BinaryNumbers(), Tally(COLUMNS, SUMS), EmbeddedFiles()
    executed = Tally(EXECUTED, EXECUTED[2:])
    names: FunctionNames = {}
    samples = branches = 0
    contiguous = is_exact = is_count = True
    is_short = False
    for profile in map(numbers.renumbered, profiles):
        tally.add(profile.edges)
        if profile.executed is None:
            is_count = False
        else:
            executed.add(profile.executed)
        add_names(names, profile)
        is_exact &= profile.is_exact
        is_short |= profile.is_short
        embedded.update(profile.embedded)
        samples += profile.samples
        branches += profile.branches
        contiguous &= profile.contiguous
    total = Profile(tuple(numbers.binaries), tally.rows(), samples, branches, contiguous, embedded)
    return total._replace(
        is_exact=is_exact,
        is_short=is_exact and is_short,
        executed=executed.rows() if is_count else None,
        names=names if is_count else None,
    )

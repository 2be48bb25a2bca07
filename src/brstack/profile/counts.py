"""A profile: how often each branch was taken, and how far the code then ran straight on.

Places are kept by binary and *position* (for an ELF file, the file offset), which a recording
gives without the binary being at hand. The build id fixes the ELF address of each position.
"""

from collections.abc import Iterable
from typing import NamedTuple

from brstack.model.binary import UNKNOWN, Binary
from brstack.util.rows import ALL_BITS, Rows, Tally

# The columns of a profile's traces. A trace is a branch, and the range from its target to `END`,
# the source of the next branch. The first KEY_WIDTH columns tell traces apart.
SOURCE_BINARY, SOURCE, TARGET_BINARY, TARGET, END, DETAIL, COUNT, MISPREDICTS, CYCLES = range(9)
KEY_WIDTH = COUNT
WIDTH = CYCLES + 1

# The END of a trace after whose branch no range is known.
NO_END = ALL_BITS
# DETAIL holds the type bits of the flag word. A report may ask for its other bits, for the
# largest kind of page boundary that the branch crossed, and for a context above them.
CROSSES_4K = 1 << 34
CROSSES_2M = 1 << 35
CONTEXT_SHIFT = 36


class Profile(NamedTuple):
    """`contiguous` is false if a filter hid branches from some run, which then gave no ranges.

    `branches` counts every recorded entry, including those that the traces leave out.
    """

    binaries: tuple[Binary, ...] = (UNKNOWN,)
    traces: Rows = Rows(WIDTH)
    samples: int = 0
    branches: int = 0
    contiguous: bool = True

    def with_sources(self) -> Rows:
        """The traces whose branch has a known source. The others count only for their range."""
        return self.traces.where(self.traces.select(SOURCE_BINARY, SOURCE))

    def edges(self) -> Rows:
        """Rows of source binary, source, target binary, target, count and mispredicts."""
        columns = SOURCE_BINARY, SOURCE, TARGET_BINARY, TARGET, COUNT, MISPREDICTS
        return self.with_sources().select(*columns).summed(4)

    def ranges(self) -> Rows:
        """Rows of binary, start, end (which is included), count and cycles."""
        ended = self.traces.where(self.traces.select(END).between(0, NO_END - 1))
        return ended.select(TARGET_BINARY, TARGET, END, COUNT, CYCLES).summed(3)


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


def renumbered(traces: Rows, binaries: Iterable[Binary], numbers: BinaryNumbers) -> Rows:
    new = Rows.of(map(numbers, binaries))
    if new.column(0) == list(range(len(new))):
        return traces
    return Rows.join(
        new.take(traces.select(SOURCE_BINARY)),
        traces.select(SOURCE),
        new.take(traces.select(TARGET_BINARY)),
        traces.select(*range(TARGET, WIDTH)),
    )


def sum_profiles(profiles: Iterable[Profile]) -> Profile:
    """Holds only the sum and one profile at a time."""
    numbers = BinaryNumbers()
    tally = Tally(KEY_WIDTH, WIDTH)
    samples = branches = 0
    contiguous = True
    for profile in profiles:
        tally.add(renumbered(profile.traces, profile.binaries, numbers))
        samples += profile.samples
        branches += profile.branches
        contiguous &= profile.contiguous
    return Profile(tuple(numbers.binaries), tally.rows(), samples, branches, contiguous)

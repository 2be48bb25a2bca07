"""The run, in which all branches travel: some consecutive taken branches of one thread."""

import struct
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from brstack.model.branch import NEW_TYPE_SHIFT, TYPE_SHIFT, Branch

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

# A run's flags. The low bits are perf's cpumode.
MODE_MASK = 7
MODE_KERNEL = 1
MODE_USER = 2
# The code between neighbouring entries fell through. Filters clear this.
CONTIGUOUS = 1 << 8
# The run is a link in a complete trace of its thread. It ran from the instruction at `addr`,
# through its branches, up to but not including the instruction at `ip`, and ended at `time`.
TRACED = 1 << 9
# What the thread did before this run, or after it, is not in the trace.
STARTS = 1 << 10
STOPS = 1 << 11
# A 64-bit x86 processor ran it as 32-bit code.
CODE_32 = 1 << 12
# The last entry is there only to end a range, and is the first of its thread's next run.
LOOKS_AHEAD = 1 << 13

# Stands for a cpu or hw_index that was not recorded.
ABSENT = 2**64 - 1

# A call chain is perf's: the run's `ip`, and then return addresses, innermost first. A word from
# FIRST_CONTEXT up is no address, but says whose code the addresses after it are in.
FIRST_CONTEXT = 2**64 - 4095
USER_CONTEXT = 2**64 - 512
KERNEL_CONTEXT = 2**64 - 128
# The last word of a chain whose outer frames are missing. perf passes over an empty context.
CUT = USER_CONTEXT
# Without hardware, a chain is cut after so many return addresses.
MOST_CALLERS = 500


class Run(NamedTuple):
    """Some taken branches of one thread, oldest first. `time` is in nanoseconds."""

    time: int = 0
    pid: int = 0
    tid: int = 0
    cpu: int = ABSENT
    event: int = 0
    ip: int = 0
    period: int = 1
    addr: int = 0
    flags: int = MODE_USER | CONTIGUOUS
    hw_index: int = ABSENT
    branches: tuple[Branch, ...] = ()
    call_chain: tuple[int, ...] = ()

    @property
    def contiguous(self) -> bool:
        return bool(self.flags & CONTIGUOUS)


class RunHeader(NamedTuple):
    """The numbers that loops in Python need of a run. It has `entries` branches from `first` on."""

    time: int
    pid: int
    ip: int
    addr: int
    first: int
    entries: int


# Run's numbers, then the first index and count of its entries and of its call chain.
HEADER_FIELDS = (*Run._fields[:-2], "first", "count", "chain_first", "chain_count")
HEADER = struct.Struct(f"={len(HEADER_FIELDS)}Q")
_FLAGS = HEADER_FIELDS.index("flags")
_BRIEF_HEADER = struct.Struct("=2Q24xQ8xQ16x2Q")
ENTRY = struct.Struct("=3Q")

Buffer = bytes | bytearray | memoryview


class RunBatch:
    """Many runs in flat arrays: what every reader yields, and every compiled loop takes.

    The arrays hold native 64-bit words, laid out as in layout.pxd.

    Whoever makes a batch ensures that each header's indices lie inside the arrays, so that compiled
    loops need not check them. `counters` is empty, or has one word for each entry. `accesses` is
    empty, or has each run's weight and data source, as `perf mem` records them.
    """

    __slots__ = ("accesses", "chains", "counters", "entries", "headers")

    def __init__(
        self,
        headers: Buffer,
        entries: Buffer,
        chains: Buffer = b"",
        counters: Buffer = b"",
        accesses: Buffer = b"",
    ) -> None:
        self.headers = headers
        self.entries = entries
        self.chains = chains
        self.counters = counters
        self.accesses = accesses

    @classmethod
    def from_runs(cls, runs: Iterable[Run]) -> "RunBatch":
        headers, entries, chains = bytearray(), bytearray(), bytearray()
        for run in runs:
            spans = len(entries) // ENTRY.size, len(run.branches)
            chain_spans = len(chains) // 8, len(run.call_chain)
            headers += HEADER.pack(*run[:-2], *spans, *chain_spans)
            entries += b"".join(ENTRY.pack(*branch) for branch in run.branches)
            chains += struct.pack(f"={len(run.call_chain)}Q", *run.call_chain)
        return cls(headers, entries, chains)

    def __len__(self) -> int:
        return len(self.headers) // HEADER.size

    @property
    def entry_count(self) -> int:
        return len(self.entries) // ENTRY.size

    @property
    def is_traced(self) -> bool:
        """Whether these runs belong to a complete trace."""
        return bool(self.headers and HEADER.unpack_from(self.headers)[_FLAGS] & TRACED)

    @property
    def branches(self) -> "NDArray[numpy.void]":
        """Every run's branches, as a NumPy view with the fields `source`, `target` and `flags`."""
        return _view(self.entries, Branch._fields)

    @property
    def runs(self) -> "NDArray[numpy.void]":
        """A NumPy view with HEADER_FIELDS. A run has `count` of the branches, from `first` on."""
        return _view(self.headers, HEADER_FIELDS)

    @property
    def types(self) -> "NDArray[numpy.uint8]":
        """Each branch's BranchType as a number. A future kernel's may lie beyond those."""
        bits = self.branches["flags"] >> TYPE_SHIFT
        plain, new = bits & 15, bits >> NEW_TYPE_SHIFT - TYPE_SHIFT & 15
        numbers: NDArray[numpy.uint8] = (plain + (plain == 15) * new).astype("u1")
        return numbers

    def header(self, index: int) -> RunHeader:
        return RunHeader._make(_BRIEF_HEADER.unpack_from(self.headers, index * HEADER.size))

    def __iter__(self) -> Iterator[Run]:
        """Makes a Python object for each run and branch: convenient, and slow."""
        for *numbers, first, count, chain_first, chain_count in HEADER.iter_unpack(self.headers):
            entries = self.entries[first * ENTRY.size : (first + count) * ENTRY.size]
            branches = tuple(map(Branch._make, ENTRY.iter_unpack(entries)))
            chain = struct.unpack_from(f"={chain_count}Q", self.chains, chain_first * 8)
            yield Run._make((*numbers, branches, chain))


def _view(data: Buffer, fields: tuple[str, ...]) -> "NDArray[numpy.void]":
    import numpy

    return numpy.frombuffer(data, _record_type(fields))


@cache
def _record_type(fields: tuple[str, ...]) -> "numpy.dtype[numpy.void]":
    import numpy

    return numpy.dtype([(field, "u8") for field in fields])

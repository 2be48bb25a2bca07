"""Runs of taken branches, in batches of flat arrays."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from brstack.model.branch import Branch

# A run's flags. The low bits are perf's cpumode.
MODE_MASK = 7
MODE_KERNEL = 1
MODE_USER = 2
# The code between neighbouring entries ran straight through. Filters clear this.
CONTIGUOUS = 1 << 8

# Stands for a cpu or hw_index that was not recorded.
ABSENT = 2**64 - 1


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


# Run's numbers, then the first index and count of its entries and of its call chain.
HEADER_FIELDS = (*Run._fields[:-2], "first", "count", "chain_first", "chain_count")
HEADER = struct.Struct(f"={len(HEADER_FIELDS)}Q")
ENTRY = struct.Struct("=3Q")

Buffer = bytes | bytearray | memoryview


class RunBatch:
    """Many runs in three byte arrays of native 64-bit words, laid out as in layout.pxd.

    Whoever makes a batch ensures that each header's indices lie inside the arrays, so that
    compiled loops need not check them. `counters` is empty, or has one word for each entry.
    `accesses` is empty, or has each run's weight and data source, as `perf mem` records them.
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

    def __iter__(self) -> Iterator[Run]:
        """Makes a Python object for each run and branch: convenient, and slow."""
        for *numbers, first, count, chain_first, chain_count in HEADER.iter_unpack(self.headers):
            entries = self.entries[first * ENTRY.size : (first + count) * ENTRY.size]
            branches = tuple(map(Branch._make, ENTRY.iter_unpack(entries)))
            chain = struct.unpack_from(f"={chain_count}Q", self.chains, chain_first * 8)
            yield Run._make((*numbers, branches, chain))

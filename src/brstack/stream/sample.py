# cython: boundscheck=False
"""Takes branch-stack samples from one thread's taken branches, as `-c N` defines them."""

from functools import cache
from typing import Protocol

import cython
from cython.cimports.brstack.model.layout import Bytes, Entry, Header
from cython.cimports.brstack.stream.call_matching import depth_after
from cython.cimports.brstack.util.arrays import append
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memmove

from brstack.model.branch import (
    CALL_MASK,
    PRIVILEGE_SHIFT,
    RETURN_MASK,
    TYPE_SHIFT,
    BranchType,
    Privilege,
)
from brstack.model.filters import BranchFilter, kinds_of
from brstack.model.runs import CONTIGUOUS, MODE_KERNEL, MODE_MASK, STARTS, STOPS, RunBatch

# An entry that is fed to a sampler may have its filter kinds here, if its type does not give them.
KINDS_SHIFT = 40

_STOPS = cython.declare(uint64_t, STOPS)
_NOT_FOR_SAMPLES = cython.declare(uint64_t, STOPS | STARTS)
_KINDS_SHIFT = cython.declare(cython.int, KINDS_SHIFT)
_ENTRY_FLAGS = cython.declare(uint64_t, (1 << KINDS_SHIFT) - 1)
_TYPE_SHIFT = cython.declare(cython.int, TYPE_SHIFT)
_CALLS = cython.declare(uint32_t, CALL_MASK)
_RETURNS = cython.declare(uint32_t, RETURN_MASK)
# Calls deeper than this have scrolled out of a call stack for good.
_CALL_HISTORY = 4096


def needs_every_branch(branch_filter: BranchFilter) -> bool:
    """If not, a sample depends only on the `depth` branches before it."""
    return BranchFilter.STACK in branch_filter or BranchFilter.ANY not in branch_filter


class Chains(Protocol):
    """Adds to `chains` the call chains of the samples after the first `done`.

    Until then, a sample's `chain_first` counts the branches up to its end, from the phase on.
    """

    def fill(
        self, runs: RunBatch, fed: range, samples: bytearray, done: int, chains: bytearray
    ) -> None:
        """The samples end in the fed runs."""

    def mark_gap(self, samples: bytearray, done: int, chains: bytearray) -> None:
        """There is at most one, which ends at the gap."""


@cython.final
@cython.cclass
class Sampler:
    """Stands in for branch hardware: keeps a thread's latest branches, and samples them.

    The period of each run that it is fed is that run's count, plus any branches left out before it.
    """

    _period: uint64_t
    _depth: uint64_t
    _phase: uint64_t
    _position: uint64_t
    _types: uint32_t
    _kinds: uint64_t
    _follows_calls: cython.bint
    _entry_flags: uint64_t
    _run_flags: uint64_t
    # The newest branches that passed the filter, oldest first, and how many are in no sample.
    _storage: bytearray
    _stack: cython.pointer[Entry]
    _history: uint64_t
    _held: uint64_t
    _fresh: uint64_t
    _latest: Header
    _headers: bytearray
    _entries: bytearray
    _chains: bytearray
    _call_chains: Chains | None
    most_bytes = cython.declare(cython.Py_ssize_t, visibility="public")

    def __init__(
        self,
        branch_filter: BranchFilter,
        depth: int,
        period: int,
        phase: int = 0,
        call_chains: Chains | None = None,
    ) -> None:
        self._period, self._depth, self._phase = period, depth, phase
        self._position, self._call_chains = phase, call_chains
        self.most_bytes = 1 << 20
        self._follows_calls = BranchFilter.STACK in branch_filter
        self._types = sum(1 << each for each in _selected_types(int(branch_filter)))
        self._kinds = int(branch_filter)
        if BranchFilter.PRIV in branch_filter:
            self._entry_flags = Privilege.USER << PRIVILEGE_SHIFT
        self._run_flags = 0 if needs_every_branch(branch_filter) else CONTIGUOUS
        self._history = max(depth, _CALL_HISTORY if self._follows_calls else 128)
        self._storage = bytearray(2 * self._history * cython.sizeof(Entry))
        self._stack = cython.cast(cython.pointer[Entry], cython.cast(cython.p_char, self._storage))
        self._headers, self._entries, self._chains = bytearray(), bytearray(), bytearray()

    @property
    def is_full(self) -> bool:
        return len(self._entries) + len(self._chains) >= self.most_bytes

    @property
    def count(self) -> int:
        """Of the samples that have not been taken."""
        return len(self._headers) // cython.sizeof(Header)

    def feed(self, runs: RunBatch, first: cython.Py_ssize_t = 0) -> int:
        """Takes runs from `first` on, until the samples are large. Returns where it stopped."""
        headers: Bytes = runs.headers
        entries: Bytes = runs.entries
        count: cython.Py_ssize_t = len(runs)
        header = cython.cast(cython.pointer[Header], cython.address(headers[0]))
        entry = cython.cast(cython.pointer[Entry], cython.address(entries[0]))
        done = self.count
        end: cython.Py_ssize_t = first
        while end < count and not self.is_full:
            self._feed_run(header + end, entry + header[end].first)
            end += 1
        if self._call_chains is not None:
            self._call_chains.fill(runs, range(first, end), self._headers, done, self._chains)
        return end

    def mark_gap(self) -> None:
        """Ends the stack. What the next sample would have had of it becomes a short sample."""
        done = self.count
        self._end_stack()
        if self._call_chains is not None:
            self._call_chains.mark_gap(self._headers, done, self._chains)

    @cython.cfunc
    def _end_stack(self) -> cython.void:
        due: uint64_t = self._fresh
        if self._period > self._depth:
            due = min(due, self._depth - min(self._period - self._phase, self._depth))
        if due and self._held:
            self._sample(self._depth if self._follows_calls else due)
        self._held = self._fresh = 0

    def resample(self, wanted: uint64_t, period: uint64_t, earliest: uint64_t) -> None:
        """Picks so many samples evenly, and gives them this period and no time before `earliest`.

        If it has too few, some are picked more than once.
        """
        count: uint64_t = self.count
        headers, entries = self._headers, self._entries
        self._headers, self._entries = bytearray(), bytearray()
        header = cython.cast(cython.pointer[Header], cython.cast(cython.p_char, headers))
        entry = cython.cast(cython.pointer[Entry], cython.cast(cython.p_char, entries))
        index: uint64_t
        for index in range(wanted if count else 0):
            kept: Header = header[(2 * index + 1) * count // (2 * wanted)]
            first: uint64_t = len(self._entries) // cython.sizeof(Entry)
            append(self._entries, entry + kept.first, kept.count * cython.sizeof(Entry))
            kept.first, kept.period, kept.time = first, period, max(kept.time, earliest)
            append(self._headers, cython.address(kept), cython.sizeof(Header))

    def take(self) -> RunBatch:
        """The samples so far."""
        batch = RunBatch(self._headers, self._entries, self._chains)
        self._headers, self._entries, self._chains = bytearray(), bytearray(), bytearray()
        return batch

    @cython.cfunc
    def _feed_run(self, run: cython.pointer[Header], entry: cython.pointer[Entry]) -> cython.void:
        if run[0].period > run[0].count:
            self._phase = (self._phase + run[0].period - run[0].count) % self._period
            self._position += run[0].period - run[0].count
            self._held = self._fresh = 0
        ip: uint64_t = self._latest.ip
        self._latest = run[0]
        self._latest.ip = ip
        left: uint64_t = run[0].count
        while left:
            count: uint64_t = min(left, self._period - self._phase)
            self._take(entry, count)
            entry += count - 1
            self._latest.ip = entry[0].target or entry[0].source
            entry += 1
            left -= count
            self._phase += count
            self._position += count
            if self._phase == self._period:
                self._phase = 0
                self._sample(self._depth)
        if run[0].flags & _STOPS:
            self._end_stack()

    @cython.cfunc
    @cython.exceptval(check=False)
    def _take(self, entry: cython.pointer[Entry], count: uint64_t) -> cython.void:
        """Takes entries between which no sample falls, so that only the last few can matter."""
        first: uint64_t = 0
        if count > 2 * self._depth and not self._follows_calls:
            first = count
            wanted: uint64_t = self._depth
            while first and wanted:
                first -= 1
                wanted -= self._selects(entry + first)
        index: uint64_t
        for index in range(first, count):
            if self._follows_calls:
                self._follow_call(entry + index)
            elif self._selects(entry + index):
                self._push(entry + index)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _selects(self, entry: cython.pointer[Entry]) -> cython.bint:
        kinds: uint64_t = entry[0].flags >> _KINDS_SHIFT
        return (kinds & self._kinds if kinds else self._types >> _type_of(entry) & 1) != 0

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _push(self, entry: cython.pointer[Entry]) -> cython.void:
        if self._held == 2 * self._history:
            self._held = self._history
            memmove(self._stack, self._stack + self._held, self._held * cython.sizeof(Entry))
        self._stack[self._held] = entry[0]
        self._stack[self._held].flags = entry[0].flags & _ENTRY_FLAGS | self._entry_flags
        self._held += 1
        self._fresh += 1

    @cython.cfunc
    @cython.exceptval(check=False)
    def _follow_call(self, entry: cython.pointer[Entry]) -> cython.void:
        kind: uint32_t = _type_of(entry)
        depth: uint64_t = depth_after(
            self._stack, self._held, entry, _CALLS >> kind & 1, _RETURNS >> kind & 1
        )
        if depth > self._held:
            self._push(entry)
        else:
            self._held = depth

    @cython.cfunc
    def _sample(self, most: uint64_t) -> cython.void:
        header: Header = self._latest
        header.flags = header.flags & ~_NOT_FOR_SAMPLES | self._run_flags
        if header.ip >> 63:
            header.flags = header.flags & ~MODE_MASK | MODE_KERNEL
        header.period = self._period
        header.first = len(self._entries) // cython.sizeof(Entry)
        header.count = min(most, self._held)
        header.chain_first = self._position if self._call_chains is not None else 0
        append(self._headers, cython.address(header), cython.sizeof(Header))
        newest = self._stack + (self._held - header.count)
        append(self._entries, newest, header.count * cython.sizeof(Entry))
        self._fresh = 0


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _type_of(entry: cython.pointer[Entry]) -> uint32_t:
    return entry[0].flags >> _TYPE_SHIFT & 15


@cache
def _selected_types(branch_filter: int) -> list[BranchType]:
    return [each for each in BranchType if kinds_of(each) & branch_filter]

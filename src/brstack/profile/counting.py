# cython: boundscheck=False
"""Counts a recording's branches into a profile: the one loop that touches every branch.

That loop only counts entries as they were recorded, in a hash table of slots (see cells.pxd). A
slot's addresses are looked up once, when it is taken, which gives its edge. When the table fills
up, its counts are added to those edges and it starts again.
"""

import mmap
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any

import cython
from cython.cimports.brstack.model.layout import Bytes, Entry, Header, WritableBytes
from cython.cimports.brstack.profile.cells import (
    COUNT_SHIFT,
    LENGTH_SHIFT,
    REGION_PAIRS,
    EdgeRow,
    EdgeSlot,
    KnownRegion,
)
from cython.cimports.brstack.util.bits import bytearray_words, prefetch
from cython.cimports.brstack.util.hashing import scrambled
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memset

from brstack.model import branch, runs
from brstack.model.branch import TYPE_BITS
from brstack.model.events import Event
from brstack.model.runs import RunBatch
from brstack.profile import counts
from brstack.profile.counts import BinaryNumbers, Counting, Profile
from brstack.symbols.space import Space
from brstack.symbols.spaces import AddressSpaces
from brstack.util.numbering import Numbering
from brstack.util.rows import Rows, Tally

_TYPE_BITS = cython.declare(uint64_t, TYPE_BITS)
_NO_END = cython.declare(uint64_t, counts.NO_END)
_CONTEXT_SHIFT = cython.declare(cython.int, counts.CONTEXT_SHIFT)
_CONTIGUOUS = cython.declare(uint64_t, runs.CONTIGUOUS)
_LOOKS_AHEAD = cython.declare(uint64_t, runs.LOOKS_AHEAD)
_NOT_TAKEN = cython.declare(uint64_t, branch.NOT_TAKEN)
_SPECULATION = cython.declare(uint64_t, 3 << branch.SPECULATION_SHIFT)
_WRONG_PATH = cython.declare(
    uint64_t, branch.Speculation.SPEC_WRONG_PATH << branch.SPECULATION_SHIFT
)

_CROSSES_4K = cython.declare(uint64_t, counts.CROSSES_4K)
_CROSSES_2M = cython.declare(uint64_t, counts.CROSSES_2M)
_LONGEST_RANGE = cython.declare(uint64_t, 1 << 24)
_FIRST_TABLE_BITS = 11
_LAST_TABLE_BITS = 20


@cython.final
@cython.cclass
class ProfileBuilder:
    """Takes a recording's events in order, and gives its profile."""

    spaces: AddressSpaces
    context_of: Callable[[int, int, int, int], Hashable] | None
    detail_mask: uint64_t
    every_entry: cython.bint
    path_length: cython.Py_ssize_t

    joiner: Any
    numbers: BinaryNumbers
    contexts: Numbering[Hashable]
    edges: Tally
    path_columns: tuple[str, ...]
    paths: Tally
    samples: uint64_t
    branches: uint64_t
    contiguous: cython.bint

    # The table, and beside it each slot's cycles and the number of its edge among the new ones.
    table_bits: cython.int
    table: WritableBytes
    slots: cython.pointer[EdgeSlot]
    cycles: cython.pointer[uint64_t]
    slot_edges: cython.pointer[uint32_t]
    # The slots' edges and paths. Until the table is drained, an edge's count is its slot's index.
    new_edges: bytearray
    new_count: cython.Py_ssize_t
    new_paths: Tally
    # For each entry of the current run: its tag, its slot's index, and room for a copy of it.
    scratch: bytearray

    # The current run's thread. Threads with the same mappings and context share a number.
    space: Space
    space_key: uint64_t
    context: uint64_t
    thread: uint64_t
    threads: dict[object, tuple[Space, int, int, int]]
    thread_numbers: dict[tuple[int, int], int]

    # A cache of regions, in pairs: the latest to have a hash, and the one before it.
    region_store: bytearray
    regions: cython.pointer[KnownRegion]

    def __init__(self, spaces: AddressSpaces, counting: Counting) -> None:
        self.spaces = spaces
        self.context_of, self.detail_mask, self.every_entry, self.path_length = counting
        self.numbers, self.contexts = BinaryNumbers(), Numbering()
        self.edges = Tally(counts.COLUMNS, counts.SUMS)
        self.path_columns = (*map("edge_{}".format, range(counting.path_length or 1)), "count")
        self.paths = Tally(self.path_columns, ("count",))
        self.new_paths = Tally(self.path_columns, ("count",))
        self.contiguous = True
        self.new_edges, self.scratch = bytearray(), bytearray()
        self.threads, self.thread_numbers = {}, {}
        self.region_store = bytearray(2 * REGION_PAIRS * cython.sizeof(KnownRegion))
        self.regions = cython.cast(cython.pointer[KnownRegion], bytearray_words(self.region_store))
        self.make_table(_FIRST_TABLE_BITS)

    def add(self, event: Event) -> None:
        if isinstance(event, RunBatch):
            for batch in self.joined(event):
                self.add_batch(batch.headers, batch.entries)
        else:
            self.spaces.apply(event)
            self.threads.clear()

    def __len__(self) -> int:
        """How many edges have left the table."""
        return len(self.edges)

    def take(self, is_last: bool) -> Profile:
        """Hands over what has been counted since the last time."""
        for batch in self.joiner.flush() if self.joiner and is_last else ():
            self.add_batch(batch.headers, batch.entries)
        self.drain()
        totals = self.samples, self.branches, self.contiguous
        self.samples = self.branches = 0
        contexts, paths = tuple(self.contexts.values), self.paths.rows()
        binaries = tuple(self.numbers.binaries)
        return Profile(binaries, self.edges.rows(), *totals, contexts=contexts, paths=paths)

    def joined(self, batch: RunBatch) -> Iterable[RunBatch]:
        """A complete trace has ranges between its runs too."""
        if not batch.is_traced:
            return [batch]
        if self.joiner is None:
            from brstack.stream.gaps import Joiner

            self.joiner = Joiner(marks_starts=not self.every_entry and not self.path_length)
        return list(self.joiner.join(batch))

    @cython.cfunc
    def add_batch(self, header_bytes: Bytes, entry_bytes: Bytes) -> cython.int:
        if not len(header_bytes):
            return 0
        headers = cython.cast(cython.pointer[Header], cython.address(header_bytes[0]))
        entries = cython.cast(cython.pointer[Entry], cython.address(entry_bytes[0]))
        index: cython.size_t
        for index in range(len(header_bytes) // cython.sizeof(Header)):
            run: cython.pointer[Header] = headers + index
            count: cython.Py_ssize_t = run[0].count
            if not index or not _same_thread(run, headers + (index - 1)):
                self.enter(run)
            if 2 * (self.new_count + count) > 1 << self.table_bits or self.thread >> 20:
                self.make_room(count)
                self.enter(run)
            if not self.thread:
                continue
            self.samples += 1
            falls_through: cython.bint = run[0].flags & _CONTIGUOUS != 0
            if count and not falls_through:
                self.contiguous = False
            ahead: cython.bint = run[0].flags & _LOOKS_AHEAD != 0
            first = entries + run[0].first
            # Neither of the entries that a Joiner makes up is a branch.
            is_start: cython.bint = count > ahead and first[0].flags == _TYPE_BITS
            self.branches += count - ahead - (is_start and not first[0].source)
            self.add_run(first, count, falls_through and not self.every_entry, ahead)
        return 0

    @cython.cfunc
    def enter(self, run: cython.pointer[Header]) -> cython.int:
        """Makes the run's thread the current one, with the number 0 if it is not wanted."""
        event, pid, tid, cpu = run[0].event, run[0].pid, run[0].tid, run[0].cpu
        thread: object = pid
        if self.context_of is not None:
            thread = event, pid, tid, cpu
        known = self.threads.get(thread)
        if known is None:
            space, numbers = self.spaces.of(pid), self.thread_numbers
            context = self.context_of(event, pid, tid, cpu) if self.context_of else 0
            known = space, space.key, 0, 0
            if context is not None:
                key = space.key, self.contexts(context)
                known = space, *key, numbers.setdefault(key, len(numbers) + 1)
            self.threads[thread] = known
        self.space, self.space_key, self.context, self.thread = known
        return 0

    @cython.cfunc
    def add_run(
        self,
        entries: cython.pointer[Entry],
        count: cython.Py_ssize_t,
        falls_through: cython.bint,
        ahead: cython.bint,
    ) -> cython.int:
        if len(self.scratch) < 40 * count:
            self.scratch = bytearray(40 * count)
        tags: cython.pointer[uint64_t] = bytearray_words(self.scratch)
        places: cython.pointer[uint64_t] = tags + count
        if not self.every_entry and _any_untaken(entries, count):
            kept = cython.cast(cython.pointer[Entry], places + count)
            count = _copy_taken(entries, count, kept)
            entries = kept
        if falls_through and _repeats_newest(entries, count):
            count -= 1

        slots: cython.pointer[EdgeSlot] = self.slots
        thread: uint64_t = self.thread
        # The lowest bit says that the branch was mispredicted.
        mask: uint64_t = self.detail_mask & (_CROSSES_4K - 1) | 1
        longest: uint64_t = _LONGEST_RANGE if falls_through else 0
        shift: cython.int = 64 - self.table_bits
        index: cython.Py_ssize_t
        # Hashing the whole run first lets its slots arrive from memory together.
        for index in range(count):
            source: uint64_t = entries[index].source
            target: uint64_t = entries[index].target
            length: uint64_t = entries[index + 1].source - target if index + 1 < count else longest
            tag: uint64_t = (length + 1 if length < longest else 0) << LENGTH_SHIFT
            tag |= entries[index].flags & mask
            place: uint64_t = scrambled(scrambled(source) ^ target << 13 ^ tag + thread) >> shift
            tags[index] = tag
            places[index] = place
            prefetch(slots + place)

        count -= ahead
        last: uint64_t = (cython.cast(uint64_t, 1) << self.table_bits) - 1
        for index in range(count):
            source, target, tag = entries[index].source, entries[index].target, tags[index]
            place = places[index]
            while _differs(slots + place, source, target, tag, thread):
                if not slots[place].tally:
                    slots[place] = EdgeSlot(source, target, tag, thread)
                    self.add_edge(place)
                    break
                place = places[index] = (place + 1) & last
            slots[place].tally += 1 << COUNT_SHIFT
            # An entry's cycles are those of the range that ends at it.
            if tag >> LENGTH_SHIFT and entries[index + 1].flags & 0xFFFF0:
                self.cycles[place] += entries[index + 1].flags >> 4 & 0xFFFF
        if 0 < self.path_length <= count:
            self.add_paths(places, count)
        return 0

    @cython.cfunc
    def add_edge(self, place: uint64_t) -> cython.int:
        """Looks a new slot's addresses up in the current thread's mappings."""
        if not self.new_count % 256:
            self.new_edges += bytes(cython.sizeof(EdgeRow) * 256)
        slot: EdgeSlot = self.slots[place]
        source: KnownRegion = self.region(slot.source)[0]
        target: KnownRegion = self.region(slot.target)[0]
        edge = _edge_rows(self.new_edges) + self.new_count
        edge[0].source_binary, edge[0].source = source.binary, slot.source - source.base
        edge[0].target_binary, edge[0].target = target.binary, slot.target - target.base
        edge[0].end, edge[0].count = _NO_END, place
        if slot.tag >> LENGTH_SHIFT and slot.target:
            end: uint64_t = slot.target + (slot.tag >> LENGTH_SHIFT) - 1
            region = self.region(end)
            if region[0].binary == target.binary and region[0].base == target.base:
                edge[0].end = end - target.base
        edge[0].detail = slot.tag & self.detail_mask & (_CROSSES_4K - 1)
        edge[0].detail |= self.context << _CONTEXT_SHIFT
        if self.detail_mask & _CROSSES_4K and (slot.source ^ slot.target) >> 12:
            edge[0].detail |= _CROSSES_2M if (slot.source ^ slot.target) >> 21 else _CROSSES_4K
        if self.path_length:
            self.slot_edges[place] = self.new_count
        self.new_count += 1
        return 0

    @cython.cfunc
    def add_paths(self, places: cython.pointer[uint64_t], count: cython.Py_ssize_t) -> cython.int:
        length: cython.Py_ssize_t = self.path_length
        paths = Rows(self.path_columns, bytearray(8 * (length + 1) * count))
        cells: cython.pointer[uint64_t] = bytearray_words(paths.data)
        edges = _edge_rows(self.new_edges)
        found: cython.Py_ssize_t = 0
        linked: cython.Py_ssize_t = 0
        index: cython.Py_ssize_t
        step: cython.Py_ssize_t
        for index in range(count):
            places[index] = self.slot_edges[places[index]]
            if linked >= length - 1:
                for step in range(length):
                    cells[found * (length + 1) + step] = places[index + 1 - length + step]
                cells[found * (length + 1) + length] = 1
                found += 1
            linked = linked + 1 if edges[places[index]].end != _NO_END else 0
        self.new_paths.add(paths, found)
        return 0

    @cython.cfunc
    def drain(self) -> cython.int:
        """Empties the table into the edges and paths."""
        index: cython.Py_ssize_t
        for index in range(self.new_count):
            edge = _edge_rows(self.new_edges) + index
            place: uint64_t = edge[0].count
            slot = self.slots + place
            edge[0].count = slot[0].tally >> COUNT_SHIFT
            edge[0].mispredicts = edge[0].count * (slot[0].tag & 1)
            edge[0].cycles = 0
            if slot[0].tag >> LENGTH_SHIFT and self.cycles[place]:
                edge[0].cycles = self.cycles[place] * (edge[0].end != _NO_END)
                self.cycles[place] = 0
            memset(slot, 0, cython.sizeof(EdgeSlot))
        numbers = self.edges.add(Rows(counts.COLUMNS, self.new_edges), self.new_count)
        if self.path_length:
            self.paths.add(self.new_paths.rows().translated(numbers))
        self.new_edges = bytearray()
        self.new_count = 0
        self.threads.clear()
        self.thread_numbers.clear()
        return 0

    @cython.cfunc
    def make_room(self, count: cython.Py_ssize_t) -> cython.int:
        self.drain()
        # A table's paths take several times its own memory.
        most = _LAST_TABLE_BITS - 2 * bool(self.path_length)
        bits = max(min(self.table_bits + 3, most), int(2 * count).bit_length())
        if bits > self.table_bits:
            self.make_table(bits)
        return 0

    @cython.cfunc
    def make_table(self, bits: cython.int) -> cython.int:
        size: cython.size_t = cython.cast(cython.size_t, 1) << bits
        memory = mmap.mmap(-1, (cython.sizeof(EdgeSlot) + 8 + 4) * size, mmap.MAP_PRIVATE)
        # Small pages would cost a TLB miss for most entries of a large program.
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE, 0, cython.sizeof(EdgeSlot) * size)
        self.table_bits = bits
        self.table = memoryview(memory)
        self.slots = cython.cast(cython.pointer[EdgeSlot], cython.address(self.table[0]))
        self.cycles = cython.cast(cython.pointer[uint64_t], self.slots + size)
        self.slot_edges = cython.cast(cython.pointer[uint32_t], self.cycles + size)
        return 0

    @cython.cfunc
    @cython.inline
    def region(self, address: uint64_t) -> cython.pointer[KnownRegion]:
        number: uint64_t = (address >> 16 ^ address >> 29) + self.space_key * 2731
        pair = self.regions + 2 * (number & REGION_PAIRS - 1)
        if pair[0].space_key == self.space_key and address - pair[0].first <= pair[0].extent:
            return pair
        return self.other_region(address, pair)

    @cython.cfunc
    def other_region(
        self, address: uint64_t, pair: cython.pointer[KnownRegion]
    ) -> cython.pointer[KnownRegion]:
        if pair[1].space_key == self.space_key and address - pair[1].first <= pair[1].extent:
            return pair + 1
        first, last, region = self.space.extent(address)
        # Hardware writes 0 for an address that it does not know, whatever is mapped there.
        if not first and not self.every_entry:
            first, last, region = (1, last, region) if address else (0, 0, None)
        base, binary = (region.base, self.numbers(region.image.binary)) if region else (0, 0)
        pair[1] = pair[0]
        pair[0] = KnownRegion(self.space_key, first, last - first, base, binary)
        return pair


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _differs(
    slot: cython.pointer[EdgeSlot],
    source: uint64_t,
    target: uint64_t,
    tag: uint64_t,
    thread: uint64_t,
) -> uint64_t:
    """Compares the whole key with no branch. The shift drops the count."""
    addresses: uint64_t = slot[0].source ^ source | slot[0].target ^ target
    return addresses | slot[0].tag ^ tag | (slot[0].tally ^ thread) << 64 - COUNT_SHIFT


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _edge_rows(data: bytearray) -> cython.pointer[EdgeRow]:
    return cython.cast(cython.pointer[EdgeRow], bytearray_words(data))


@cython.cfunc
@cython.exceptval(check=False)
def _any_untaken(entries: cython.pointer[Entry], count: cython.Py_ssize_t) -> cython.bint:
    """May say yes in vain, but only for recordings that hold speculation."""
    flags: uint64_t = 0
    index: cython.Py_ssize_t
    for index in range(count):
        flags |= entries[index].flags
    return flags & (_NOT_TAKEN | _WRONG_PATH) != 0


@cython.cfunc
@cython.exceptval(check=False)
def _repeats_newest(entries: cython.pointer[Entry], count: cython.Py_ssize_t) -> cython.bint:
    """Skylake often stores its newest entry twice, as if the code in between had run.

    Its entries have cycle counts, which exact recordings lack. A true loop of one branch is
    believed if the stack shows it turning elsewhere too.
    """
    if count < 2:
        return False
    newest: Entry = entries[count - 1]
    if newest.source != entries[count - 2].source or newest.target != entries[count - 2].target:
        return False
    index: cython.Py_ssize_t
    for index in range(count - 2):
        if entries[index].target == newest.target and entries[index + 1].source == newest.source:
            return False
    return newest.flags & 0xFFFF0 != 0


@cython.cfunc
@cython.exceptval(check=False)
def _copy_taken(
    entries: cython.pointer[Entry], count: cython.Py_ssize_t, kept: cython.pointer[Entry]
) -> cython.Py_ssize_t:
    taken: cython.Py_ssize_t = 0
    index: cython.Py_ssize_t
    for index in range(count):
        flags: uint64_t = entries[index].flags
        kept[taken] = entries[index]
        taken += not flags & _NOT_TAKEN and flags & _SPECULATION != _WRONG_PATH
    return taken


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _same_thread(one: cython.pointer[Header], other: cython.pointer[Header]) -> cython.bint:
    return (
        one[0].tid == other[0].tid
        and one[0].pid == other[0].pid
        and one[0].cpu == other[0].cpu
        and one[0].event == other[0].event
    )

# cython: boundscheck=False
"""Sums runs into traces: the one loop that touches every branch.

That loop only counts entries as they were recorded, in a hash table of four-word slots:

    source | target | (range length + 1, or 0) << 34, flags | count << 24, thread

A slot's addresses are looked up once, when it is taken, which gives its trace. When the table
fills up, its counts are added to those traces and it starts again.
"""

import mmap
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import cython
from cython.cimports.brstack.model.layout import Bytes, Entry, Header, WritableBytes
from cython.cimports.brstack.util.bits import bytearray_words, prefetch
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memset

from brstack.model import branch, runs
from brstack.model.branch import TYPE_BITS
from brstack.model.events import Event
from brstack.model.runs import RunBatch
from brstack.profile import counts
from brstack.profile.counts import BinaryNumbers, Profile
from brstack.symbols.space import Space
from brstack.symbols.spaces import AddressSpaces
from brstack.util.rows import Rows, Tally

_WIDTH = cython.declare(cython.Py_ssize_t, counts.WIDTH)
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

# Given a run's event, pid, tid and cpu: a number for its traces' context, or None to skip it.
ContextOf = Callable[[int, int, int, int], int | None]


@cython.final
@cython.cclass
class ProfileBuilder:
    """Takes a recording's events in order, and gives its profile.

    With `every_entry` it counts as perf's report does: all entries, and no ranges. With a
    `path_length` it also counts each sequence of that many traces that ran one after another.
    """

    spaces: AddressSpaces
    context_of: ContextOf | None
    flag_mask: uint64_t
    every_entry: cython.bint
    path_length: cython.Py_ssize_t

    joiner: Any
    numbers: BinaryNumbers
    traces: Tally
    paths: Tally
    samples: uint64_t
    branches: uint64_t
    contiguous: cython.bint

    # The table, and beside it each slot's cycles and the number of its trace among the new ones.
    table_bits: cython.int
    table: WritableBytes
    slots: cython.pointer[uint64_t]
    cycles: cython.pointer[uint64_t]
    slot_traces: cython.pointer[uint32_t]
    # The slots' traces and paths. Until the table is drained, a trace's count is its slot.
    new_traces: bytearray
    new_count: cython.Py_ssize_t
    new_paths: Tally
    # Five words for each entry of the current run.
    scratch: bytearray

    # The current run's thread. Threads with the same mappings and context share a number.
    space: Space
    space_key: uint64_t
    context: uint64_t
    thread: uint64_t
    threads: dict[object, tuple[Space, int, int, int]]
    thread_numbers: dict[tuple[int, int], int]

    # A cache of regions: space key, first address, last minus first, base, binary.
    region_store: bytearray
    regions: cython.pointer[uint64_t]

    def __init__(
        self,
        spaces: AddressSpaces,
        context_of: ContextOf | None = None,
        flag_mask: int = TYPE_BITS,
        every_entry: bool = False,
        path_length: int = 0,
    ) -> None:
        self.spaces = spaces
        self.context_of = context_of
        self.flag_mask = flag_mask
        self.every_entry = every_entry
        self.path_length = path_length
        self.numbers = BinaryNumbers()
        self.traces = Tally(counts.KEY_WIDTH, counts.WIDTH)
        self.paths = Tally(max(path_length, 1), max(path_length, 1) + 1)
        self.new_paths = Tally(max(path_length, 1), max(path_length, 1) + 1)
        self.contiguous = True
        self.new_traces = bytearray()
        self.scratch = bytearray()
        self.threads = {}
        self.thread_numbers = {}
        self.region_store = bytearray(8 * 10 * 1024)
        self.regions = bytearray_words(self.region_store)
        self.make_table(_FIRST_TABLE_BITS)

    def add(self, event: Event) -> None:
        if isinstance(event, RunBatch):
            for batch in self.joined(event):
                self.add_batch(batch.headers, batch.entries)
        else:
            self.spaces.apply(event)
            self.threads.clear()

    @property
    def size(self) -> int:
        """How many traces have left the table."""
        return len(self.traces)

    def finish(self) -> Profile:
        """Hands over the traces. Counting may go on, and the totals and binaries carry over."""
        for batch in self.joiner.flush() if self.joiner else ():
            self.add_batch(batch.headers, batch.entries)
        self.drain()
        binaries = tuple(self.numbers.binaries)
        return Profile(binaries, self.traces.rows(), self.samples, self.branches, self.contiguous)

    def finish_paths(self) -> Rows:
        """Rows of `path_length` row numbers in the profile's traces, and a count."""
        self.drain()
        return self.paths.rows()

    def joined(self, batch: RunBatch) -> Iterable[RunBatch]:
        """A complete trace has ranges between its runs too."""
        if not batch.is_traced:
            return [batch]
        if self.joiner is None:
            from brstack.stream.from_trace import Joiner

            self.joiner = Joiner()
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
            self.branches += count
            straight: cython.bint = run[0].flags & _CONTIGUOUS != 0
            if count and not straight:
                self.contiguous = False
            ahead: cython.bint = run[0].flags & _LOOKS_AHEAD != 0
            self.branches -= ahead
            self.add_run(entries + run[0].first, count, straight and not self.every_entry, ahead)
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
            number = 0
            if context is not None:
                number = numbers.setdefault((space.key, context), len(numbers) + 1)
            known = self.threads[thread] = space, space.key, context or 0, number
        self.space, self.space_key, self.context, self.thread = known
        return 0

    @cython.cfunc
    def add_run(
        self,
        entries: cython.pointer[Entry],
        count: cython.Py_ssize_t,
        straight: cython.bint,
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

        slots: cython.pointer[uint64_t] = self.slots
        thread: uint64_t = self.thread
        mask: uint64_t = self.flag_mask & (_CROSSES_4K - 1) | 1
        longest: uint64_t = _LONGEST_RANGE if straight else 0
        shift: cython.int = 64 - self.table_bits
        golden: uint64_t = 0x9E3779B97F4A7C15
        index: cython.Py_ssize_t
        # Hashing the whole run first lets its slots arrive from memory together.
        for index in range(count):
            source: uint64_t = entries[index].source
            target: uint64_t = entries[index].target
            length: uint64_t = entries[index + 1].source - target if index + 1 < count else longest
            tag: uint64_t = (length + 1 if length < longest else 0) << 34
            tag |= entries[index].flags & mask
            place: uint64_t = (source * golden ^ target << 13 ^ tag + thread) * golden >> shift
            tags[index] = tag
            places[index] = place
            prefetch(slots + 4 * place)

        count -= ahead
        last: uint64_t = (cython.cast(uint64_t, 1) << self.table_bits) - 1
        for index in range(count):
            source, target, tag = entries[index].source, entries[index].target, tags[index]
            place = places[index]
            slot: cython.pointer[uint64_t] = slots + 4 * place
            while slot[0] ^ source | slot[1] ^ target | slot[2] ^ tag | (slot[3] ^ thread) << 40:
                if not slot[3]:
                    slot[0], slot[1], slot[2], slot[3] = source, target, tag, thread
                    self.add_trace(place)
                    break
                place = places[index] = (place + 1) & last
                slot = slots + 4 * place
            slot[3] += 1 << 24
            # An entry's cycles are those of the range that ends at it.
            if tag >> 34 and entries[index + 1].flags & 0xFFFF0:
                self.cycles[place] += entries[index + 1].flags >> 4 & 0xFFFF
        if 0 < self.path_length <= count:
            self.add_paths(places, count)
        return 0

    @cython.cfunc
    def add_trace(self, place: uint64_t) -> cython.int:
        if len(self.new_traces) == 8 * _WIDTH * self.new_count:
            self.new_traces += bytes(8 * _WIDTH * 256)
        row: cython.pointer[uint64_t] = bytearray_words(self.new_traces) + _WIDTH * self.new_count
        source: uint64_t = self.slots[4 * place]
        target: uint64_t = self.slots[4 * place + 1]
        tag: uint64_t = self.slots[4 * place + 2]
        region: cython.pointer[uint64_t] = self.region(source)
        row[0], row[1] = region[4], source - region[3]
        region = self.region(target)
        base: uint64_t = region[3]
        row[2], row[3], row[4] = region[4], target - base, _NO_END
        if tag >> 34 and target:
            end: uint64_t = target + (tag >> 34) - 1
            region = self.region(end)
            if region[4] == row[2] and region[3] == base:
                row[4] = end - base
        row[5] = tag & self.flag_mask & (_CROSSES_4K - 1) | self.context << _CONTEXT_SHIFT
        if self.flag_mask & _CROSSES_4K and (source ^ target) >> 12:
            row[5] |= _CROSSES_2M if (source ^ target) >> 21 else _CROSSES_4K
        row[6] = place
        if self.path_length:
            self.slot_traces[place] = self.new_count
        self.new_count += 1
        return 0

    @cython.cfunc
    def add_paths(self, places: cython.pointer[uint64_t], count: cython.Py_ssize_t) -> cython.int:
        length: cython.Py_ssize_t = self.path_length
        paths = Rows(length + 1, bytearray(8 * (length + 1) * count))
        cells: cython.pointer[uint64_t] = bytearray_words(paths.data)
        traces: cython.pointer[uint64_t] = bytearray_words(self.new_traces)
        found: cython.Py_ssize_t = 0
        linked: cython.Py_ssize_t = 0
        index: cython.Py_ssize_t
        step: cython.Py_ssize_t
        for index in range(count):
            places[index] = self.slot_traces[places[index]]
            if linked >= length - 1:
                for step in range(length):
                    cells[found * (length + 1) + step] = places[index + 1 - length + step]
                cells[found * (length + 1) + length] = 1
                found += 1
            linked = linked + 1 if traces[places[index] * _WIDTH + 4] != _NO_END else 0
        self.new_paths.add(paths, found)
        return 0

    @cython.cfunc
    def drain(self) -> cython.int:
        traces: cython.pointer[uint64_t] = bytearray_words(self.new_traces)
        index: cython.Py_ssize_t
        for index in range(self.new_count):
            row: cython.pointer[uint64_t] = traces + index * _WIDTH
            place: uint64_t = row[6]
            slot: cython.pointer[uint64_t] = self.slots + 4 * place
            row[6] = slot[3] >> 24
            row[7] = row[6] * (slot[2] & 1)
            row[8] = 0
            if slot[2] >> 34 and self.cycles[place]:
                row[8] = self.cycles[place] * (row[4] != _NO_END)
                self.cycles[place] = 0
            memset(slot, 0, 32)
        numbers = self.traces.add(Rows(_WIDTH, self.new_traces), self.new_count)
        if self.path_length:
            self.paths.add(self.new_paths.rows().translated(self.path_length, numbers))
        self.new_traces = bytearray()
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
        memory = mmap.mmap(-1, 44 * size, mmap.MAP_PRIVATE)
        # Small pages would cost a TLB miss for most entries of a large program.
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE, 0, 32 * size)
        self.table_bits = bits
        self.table = memoryview(memory)
        self.slots = cython.cast(cython.pointer[uint64_t], cython.address(self.table[0]))
        self.cycles = self.slots + 4 * size
        self.slot_traces = cython.cast(cython.pointer[uint32_t], self.cycles + size)
        return 0

    @cython.cfunc
    @cython.inline
    def region(self, address: uint64_t) -> cython.pointer[uint64_t]:
        number: uint64_t = (address >> 16 ^ address >> 29) + self.space_key * 2731
        slot: cython.pointer[uint64_t] = self.regions + 10 * (number & 1023)
        if slot[0] == self.space_key and address - slot[1] <= slot[2]:
            return slot
        return self.other_region(address, slot)

    @cython.cfunc
    def other_region(
        self, address: uint64_t, slot: cython.pointer[uint64_t]
    ) -> cython.pointer[uint64_t]:
        """Each slot has a second half, for the region that it held before."""
        if slot[5] == self.space_key and address - slot[6] <= slot[7]:
            return slot + 5
        word: cython.int
        for word in range(5):
            slot[5 + word] = slot[word]
        first, last, region = self.space.extent(address)
        # Hardware writes 0 for an address that it does not know, whatever is mapped there.
        if not first and not self.every_entry:
            first, last, region = (1, last, region) if address else (0, 0, None)
        slot[0] = self.space_key
        slot[1] = first
        slot[2] = last - first
        slot[3] = region.base if region else 0
        slot[4] = self.numbers(region.image.binary) if region else 0
        return slot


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

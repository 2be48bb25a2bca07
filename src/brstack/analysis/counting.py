# cython: boundscheck=False
"""Sums runs into traces: the one loop that touches every branch."""

from collections.abc import Callable

import cython
from cython.cimports.brstack.model.bits import bytearray_words
from cython.cimports.brstack.model.layout import Bytes, Entry, Header
from cython.cimports.libc.stdint import uint64_t

from brstack.model import branch, profile, runs
from brstack.model.events import Event
from brstack.model.profile import BinaryNumbers, Profile
from brstack.model.rows import Rows, Tally
from brstack.model.runs import RunBatch
from brstack.symbols.space import Space
from brstack.symbols.spaces import AddressSpaces

_WIDTH = cython.declare(cython.Py_ssize_t, profile.WIDTH)
_NO_END = cython.declare(uint64_t, profile.NO_END)
_CONTEXT_SHIFT = cython.declare(cython.int, profile.CONTEXT_SHIFT)
_CONTIGUOUS = cython.declare(uint64_t, runs.CONTIGUOUS)
_NOT_TAKEN = cython.declare(uint64_t, branch.NOT_TAKEN)
_SPECULATION = cython.declare(uint64_t, 3 << branch.SPECULATION_SHIFT)
_WRONG_PATH = cython.declare(
    uint64_t, branch.Speculation.SPEC_WRONG_PATH << branch.SPECULATION_SHIFT
)

_CROSSES_4K = cython.declare(uint64_t, profile.CROSSES_4K)
_CROSSES_2M = cython.declare(uint64_t, profile.CROSSES_2M)

# Given a run's event, pid, tid and cpu: a number for its traces' context, or None to skip it.
ContextOf = Callable[[int, int, int, int], int | None]


@cython.final
@cython.cclass
class TraceCounter:
    """Takes a recording's events in order, and gives its profile.

    With `every_entry` it counts as perf's report does: all entries, and no ranges. With a
    `path_length` it also counts each sequence of that many traces that ran one after another.
    """

    spaces: AddressSpaces
    context_of: ContextOf | None
    flag_mask: uint64_t
    every_entry: cython.bint
    path_length: cython.Py_ssize_t

    numbers: BinaryNumbers
    traces: Tally
    paths: Tally
    samples: uint64_t
    branches: uint64_t
    contiguous: cython.bint

    # Traces wait here, in the processor's cache, until there are enough to add to the tally.
    pending: Rows
    pending_cells: cython.pointer[uint64_t]
    pending_count: cython.Py_ssize_t
    capacity: cython.Py_ssize_t

    # The thread of the current run, and what is known of other threads since the last event.
    space: Space
    space_key: uint64_t
    context: uint64_t
    wanted: cython.bint
    threads: dict[object, tuple[Space, int, int | None]]

    # A direct-mapped cache of regions: space key, first address, last minus first, base, binary.
    region_store: bytearray
    regions: cython.pointer[uint64_t]

    def __init__(
        self,
        spaces: AddressSpaces,
        context_of: ContextOf | None = None,
        flag_mask: int = profile.TYPE_BITS,
        every_entry: bool = False,
        path_length: int = 0,
    ) -> None:
        self.spaces = spaces
        self.context_of = context_of
        self.flag_mask = flag_mask
        self.every_entry = every_entry
        self.path_length = path_length
        self.numbers = BinaryNumbers()
        self.traces = Tally(profile.KEY_WIDTH, profile.WIDTH)
        self.paths = Tally(max(path_length, 1), max(path_length, 1) + 1)
        self.contiguous = True
        self.threads = {}
        self.region_store = bytearray(8 * 5 * 8192)
        self.regions = bytearray_words(self.region_store)
        self.make_room(512)

    def add(self, event: Event) -> None:
        if isinstance(event, RunBatch):
            self.add_batch(event.headers, event.entries)
        else:
            self.spaces.apply(event)
            self.threads.clear()

    @property
    def size(self) -> int:
        """How many different traces are held."""
        return len(self.traces)

    def finish(self) -> Profile:
        """Hands over the traces. Counting may go on, and the totals and binaries carry over."""
        self.flush()
        binaries = tuple(self.numbers.binaries)
        return Profile(binaries, self.traces.rows(), self.samples, self.branches, self.contiguous)

    def finish_paths(self) -> Rows:
        """Rows of `path_length` row numbers in the profile's traces, and a count."""
        self.flush()
        return self.paths.rows()

    @cython.cfunc
    def add_batch(self, header_bytes: Bytes, entry_bytes: Bytes) -> cython.void:
        if not len(header_bytes):
            return
        headers = cython.cast(cython.pointer[Header], cython.address(header_bytes[0]))
        entries = cython.cast(cython.pointer[Entry], cython.address(entry_bytes[0]))
        index: cython.size_t
        for index in range(len(header_bytes) // cython.sizeof(Header)):
            run: cython.pointer[Header] = headers + index
            if not index or not _same_thread(run, headers + (index - 1)):
                self.enter(run)
            if not self.wanted:
                continue
            count: cython.Py_ssize_t = run[0].count
            self.samples += 1
            self.branches += count
            if self.pending_count + count > self.capacity:
                self.flush()
                self.make_room(count)
            straight: cython.bint = run[0].flags & _CONTIGUOUS != 0
            if count and not straight:
                self.contiguous = False
            self.add_run(entries + run[0].first, count, straight and not self.every_entry)

    @cython.cfunc
    def enter(self, run: cython.pointer[Header]) -> cython.void:
        event, pid, tid, cpu = run[0].event, run[0].pid, run[0].tid, run[0].cpu
        thread: object = pid
        if self.context_of is not None:
            thread = event, pid, tid, cpu
        known = self.threads.get(thread)
        if known is None:
            space = self.spaces.of(pid)
            context = self.context_of(event, pid, tid, cpu) if self.context_of else 0
            known = self.threads[thread] = space, space.key, context
        self.space, self.space_key, context = known
        self.wanted = context is not None
        self.context = context or 0

    @cython.cfunc
    def add_run(
        self, entries: cython.pointer[Entry], count: cython.Py_ssize_t, straight: cython.bint
    ) -> cython.void:
        row: cython.pointer[uint64_t] = self.pending_cells + self.pending_count * _WIDTH
        context: uint64_t = self.context << _CONTEXT_SHIFT
        every_entry: cython.bint = self.every_entry
        flag_mask: uint64_t = self.flag_mask & (_CROSSES_4K - 1)
        crossings: cython.bint = self.flag_mask & _CROSSES_4K != 0
        width: cython.Py_ssize_t = _WIDTH
        added: cython.Py_ssize_t = 0
        last_target: uint64_t = 0
        last_base: uint64_t = 0
        index: cython.Py_ssize_t
        for index in range(count):
            flags: uint64_t = entries[index].flags
            if (flags & _NOT_TAKEN or flags & _SPECULATION == _WRONG_PATH) and not every_entry:
                continue
            source: uint64_t = entries[index].source
            target: uint64_t = entries[index].target
            region: cython.pointer[uint64_t] = self.region(source)
            row[0] = region[4]
            row[1] = source - region[3]
            # A range runs forward, by at most 16 MiB, within one loaded image.
            if straight and last_target and source - last_target < 1 << 24:
                earlier: cython.pointer[uint64_t] = row + -width
                if earlier[2] == row[0] and last_base == region[3]:
                    earlier[4] = row[1]
                    earlier[8] = flags >> 4 & 0xFFFF
            region = self.region(target)
            last_target = target
            last_base = region[3]
            row[2] = region[4]
            row[3] = target - last_base
            row[4] = _NO_END
            row[5] = flags & flag_mask | context
            if crossings and (source ^ target) >> 12:
                row[5] |= _CROSSES_2M if (source ^ target) >> 21 else _CROSSES_4K
            row[6] = 1
            row[7] = flags & 1
            row[8] = 0
            row += width
            added += 1
        self.pending_count += added

    @cython.cfunc
    @cython.inline
    def region(self, address: uint64_t) -> cython.pointer[uint64_t]:
        number: uint64_t = (address >> 16 ^ address >> 29) + self.space_key * 2731
        slot: cython.pointer[uint64_t] = self.regions + 10 * (number & 4095)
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
    def make_room(self, count: cython.Py_ssize_t) -> cython.void:
        if count > self.capacity:
            self.capacity = count
            self.pending = Rows(_WIDTH, bytearray(8 * _WIDTH * count))
            self.pending_cells = bytearray_words(self.pending.data)

    @cython.cfunc
    def flush(self) -> cython.void:
        numbers = self.traces.add(self.pending, self.pending_count)
        if self.path_length:
            self.add_paths(bytearray_words(numbers.data))
        self.pending_count = 0

    @cython.cfunc
    def add_paths(self, numbers: cython.pointer[uint64_t]) -> cython.void:
        length: cython.Py_ssize_t = self.path_length
        paths = Rows(length + 1, bytearray(8 * (length + 1) * self.pending_count))
        cells: cython.pointer[uint64_t] = bytearray_words(paths.data)
        found: cython.Py_ssize_t = 0
        linked: cython.Py_ssize_t = 0
        row: cython.Py_ssize_t
        step: cython.Py_ssize_t
        for row in range(self.pending_count):
            if linked >= length - 1:
                for step in range(length):
                    cells[found * (length + 1) + step] = numbers[row + 1 - length + step]
                cells[found * (length + 1) + length] = 1
                found += 1
            linked = linked + 1 if self.pending_cells[row * _WIDTH + 4] != _NO_END else 0
        self.paths.add(paths, found)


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

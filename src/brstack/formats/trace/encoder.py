# cython: boundscheck=False
"""Packs runs into a chunk: each branch is an edge's number, stored only if it was not foreseen."""

import struct

import cython
from cython.cimports.brstack.formats.trace.edges import (
    CONTEXTS,
    EDGE_NUMBERS,
    LONGEST_RUN,
    RECENTS,
    RUN_HAS_THREAD,
    RUN_IS_32_BIT,
    RUN_STARTS,
    RUN_STOPS,
    Recent,
    Slot,
    context_of,
    history_after,
)
from cython.cimports.brstack.model.bits import (
    bytearray_start,
    bytes_start,
    leading_zeros,
    prefetch,
    trailing_zeros,
    unlikely,
)
from cython.cimports.brstack.model.layout import Bytes, Entry, Header
from cython.cimports.brstack.stream.log_cursor import LogCursor, cursor_at, entry_of, take_site
from cython.cimports.libc.stdint import int64_t, uint16_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memset

from brstack.model.runs import CODE_32, MODE_MASK, STARTS, STOPS, RunBatch
from brstack.stream.logged import LoggedRuns

LARGEST_CHUNK = 1 << 21
_STARTS = cython.declare(uint64_t, STARTS)
_STOPS = cython.declare(uint64_t, STOPS)
_CODE_32 = cython.declare(uint64_t, CODE_32)
_MODE_MASK = cython.declare(uint64_t, MODE_MASK)
# More than one run can add to any section.
_SLACK = 32 * LONGEST_RUN
_FEWEST_SLOTS = 1 << 12


@cython.final
@cython.cclass
class _Section:
    storage: bytearray
    start: cython.p_uchar
    size: uint64_t

    def __init__(self, capacity: int) -> None:
        self.storage = bytearray(capacity + _SLACK)
        self.start = cython.cast(cython.p_uchar, bytearray_start(self.storage))

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def put(self, value: uint64_t) -> cython.void:
        while value >= 128:
            self.start[self.size] = value & 127 | 128
            self.size += 1
            value >>= 7
        self.start[self.size] = value
        self.size += 1

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def put_signed(self, value: uint64_t) -> cython.void:
        self.put(value << 1 ^ cython.cast(uint64_t, cython.cast(int64_t, value) >> 63))

    @cython.cfunc
    def take(self) -> bytearray:
        size, self.size = self.size, 0
        return self.storage[:size]


@cython.final
@cython.cclass
class _Edges:
    """Numbers a chunk's edges from 1, and lists them in `section`."""

    section: _Section
    count: uint64_t
    _newest_target: uint64_t
    # Edges by hash. Number 0 marks a free slot.
    _slot_storage: bytearray
    _slots: cython.pointer[Slot]
    _shift: uint64_t
    # Each table of sites has a number, and its direct sites' edges' numbers. Holding it keeps its id.
    tables: dict[int, tuple[int, bytearray, bytearray]]
    _table: uint16_t
    _site_numbers: bytearray
    _sites: bytearray
    _sites_size: cython.Py_ssize_t
    # The other logged branches, by hash; and where a run has those.
    _recent_storage: bytearray
    _unknown_storage: bytearray

    def __init__(self, capacity: int) -> None:
        self.section = _Section(capacity)
        self._recent_storage = bytearray(RECENTS * cython.sizeof(Recent))
        self._unknown_storage = bytearray(2 * LONGEST_RUN)
        self.tables = {}
        self._slot_storage = bytearray()
        self._resize(_FEWEST_SLOTS)

    @cython.cfunc
    def take(self) -> bytearray:
        self.count = self._newest_target = 0
        memset(self._slots, 0, len(self._slot_storage))
        memset(bytearray_start(self._recent_storage), 0, len(self._recent_storage))
        self.tables, self._sites = {}, bytearray()
        return self.section.take()

    @cython.cfunc
    def look_up(
        self, entry: cython.pointer[Entry], size: uint64_t, numbers: cython.pointer[uint16_t]
    ) -> cython.void:
        slots = self._slots
        shift: uint64_t = self._shift
        index: uint64_t
        for index in range(size):
            slot = slots + (_hash(entry[index].source, entry[index].target) >> shift)
            number: uint64_t = slot[0].number
            if _differs(slot, entry + index) or not number:
                number = self._number_of(entry + index)
                slots, shift = self._slots, self._shift
            numbers[index] = number

    @cython.cfunc
    def look_up_logged(
        self, cursor: LogCursor, size: uint64_t, sites: bytearray, numbers: cython.pointer[uint16_t]
    ) -> Entry:
        """Returns the last entry."""
        if sites is not self._sites or len(sites) != self._sites_size:
            self._use(sites)
        site_numbers = cython.cast(cython.pointer[uint16_t], bytearray_start(self._site_numbers))
        last_site: uint32_t = len(self._site_numbers) // 2 - 1
        unknown = cython.cast(cython.pointer[uint16_t], bytearray_start(self._unknown_storage))
        # The log comes from memory, with targets between the runs' sites.
        logged = cursor.site
        ahead = cython.cast(cython.p_char, logged) + 4096
        count: uint64_t = 0
        index: uint64_t
        for index in range(size):
            prefetch(ahead + 8 * index)
            number: uint16_t = site_numbers[min(logged[index] >> 1, last_site)]
            numbers[index], unknown[count] = number, index
            count += number == 0
        recents = cython.cast(cython.pointer[Recent], bytearray_start(self._recent_storage))
        table: uint16_t = self._table
        target: uint64_t = 0
        for index in range(count):
            cursor.site = logged + unknown[index]
            site: uint32_t = take_site(cython.address(cursor), cython.address(target))
            recent = recents + (context_of(target) + site) % RECENTS
            if unlikely(
                recent[0].site ^ site | recent[0].target ^ target | recent[0].table ^ table
            ):
                entry: Entry = entry_of(site, target, sites)
                recent[0].site, recent[0].target, recent[0].table = site, target, table
                recent[0].number = self._number_of(cython.address(entry))
                site_numbers[min(site >> 1, last_site)] = 0 if site & 1 else recent[0].number
            numbers[unknown[index]] = recent[0].number
        return entry_of(logged[size - 1], target if logged[size - 1] & 1 else 0, sites)

    @cython.cfunc
    def _use(self, sites: bytearray) -> cython.void:
        fresh = len(self.tables) + 1, bytearray(), sites
        self._table, self._site_numbers, self._sites = self.tables.setdefault(id(sites), fresh)
        self._sites_size = len(sites)
        self._site_numbers += bytes(
            len(sites) // cython.sizeof(Entry) * 2 - len(self._site_numbers)
        )

    @cython.cfunc
    def _number_of(self, entry: cython.pointer[Entry]) -> uint64_t:
        slot = self._slot_for(entry)
        if slot[0].number:
            return slot[0].number
        self.count += 1
        memcpy(slot, entry, cython.sizeof(Entry))
        slot[0].number = self.count
        self.section.put_signed(entry[0].source - self._newest_target)
        self.section.put_signed(entry[0].target - entry[0].source)
        self.section.put(entry[0].flags)
        self._newest_target = entry[0].target
        slot_count: uint64_t = len(self._slot_storage) // cython.sizeof(Slot)
        if 8 * self.count > slot_count and slot_count < 2 * EDGE_NUMBERS:
            self._resize(2 * slot_count)
        return self.count

    @cython.cfunc
    @cython.exceptval(check=False)
    def _slot_for(self, entry: cython.pointer[Entry]) -> cython.pointer[Slot]:
        index: uint64_t = _hash(entry[0].source, entry[0].target) >> self._shift
        while self._slots[index].number and _differs(self._slots + index, entry):
            index = (index + 1) << self._shift >> self._shift
        return self._slots + index

    @cython.cfunc
    def _resize(self, slot_count: uint64_t) -> cython.void:
        old_storage, old = self._slot_storage, self._slots
        self._slot_storage = bytearray(slot_count * cython.sizeof(Slot))
        self._slots = cython.cast(cython.pointer[Slot], bytearray_start(self._slot_storage))
        self._shift = leading_zeros(slot_count) + 1
        index: uint64_t
        for index in range(len(old_storage) // cython.sizeof(Slot)):
            if old[index].number:
                self._slot_for(cython.cast(cython.pointer[Entry], old + index))[0] = old[index]


@cython.final
@cython.cclass
class ChunkEncoder:
    """A chunk is full at about `capacity` bytes. A run that does not fit goes on in the next."""

    runs = cython.declare(uint64_t, visibility="readonly")
    branches = cython.declare(uint64_t, visibility="readonly")
    earliest = cython.declare(uint64_t, visibility="readonly")
    latest = cython.declare(uint64_t, visibility="readonly")

    _capacity: uint64_t
    _runs: _Section
    _edges: _Edges
    _misses: _Section
    _numbers: _Section
    _guess_storage: bytearray
    _history: uint64_t
    _time: uint64_t
    # The latest run's thread and where it is; and where the others are, unless they have stopped.
    _pid: uint64_t
    _tid: uint64_t
    _position: uint64_t
    _is_running: cython.bint
    _positions: dict[int, int]
    # A thread's time never falls, or sorting by time would shuffle its branches.
    _thread_time: uint64_t
    _thread_times: dict[int, int]
    # How much of the current run is in earlier chunks.
    _done: uint64_t
    # Of the entries that have just been numbered.
    _first_source: uint64_t
    _last_target: uint64_t

    def __init__(self, capacity: int = LARGEST_CHUNK) -> None:
        self._capacity = capacity
        self._runs, self._edges = _Section(capacity), _Edges(capacity)
        self._misses, self._numbers = _Section(capacity), _Section(capacity)
        self._guess_storage = bytearray(2 * CONTEXTS)
        self._positions, self._thread_times = {}, {}

    def add(self, batch: RunBatch, first: cython.Py_ssize_t) -> int:
        """Takes runs from `first` on, until the chunk is full. Returns where it stopped."""
        headers: Bytes = batch.headers
        entries: Bytes = batch.entries
        count: cython.Py_ssize_t = len(batch)
        header = cython.cast(cython.pointer[Header], cython.address(headers[0]))
        entry = cython.cast(cython.pointer[Entry], cython.address(entries[0]))
        while first < count and not self._is_full():
            size: uint64_t = self._piece_size(header + first)
            piece = entry + (header[first].first + self._done)
            if size:
                self._edges.look_up(piece, size, self._new_numbers())
                self._first_source, self._last_target = piece[0].source, piece[size - 1].target
            first += self._add_piece(header + first, size)
        return first

    def add_logged(self, runs: LoggedRuns, first: cython.Py_ssize_t) -> int:
        """As `add`."""
        header = cython.cast(cython.pointer[Header], bytes_start(runs.headers))
        count: cython.Py_ssize_t = len(runs.headers) // cython.sizeof(Header)
        address: cython.size_t = runs.address
        sites: bytearray = runs.sites
        while first < count and not self._is_full():
            size: uint64_t = self._piece_size(header + first)
            cursor: LogCursor = cursor_at(address, header + first)
            if size:
                self._first_source = entry_of(cursor.site[0], 0, sites).source
                last: Entry = self._edges.look_up_logged(cursor, size, sites, self._new_numbers())
                self._last_target = last.target
            first += self._add_piece(header + first, size)
        return first

    def take(self) -> bytes:
        """The chunk's runs and branches, before compression. The next chunk starts afresh."""
        parts = [self._runs.take(), self._edges.take(), self._misses.take(), self._numbers.take()]
        self.runs = self.branches = self.earliest = self.latest = 0
        self._history = self._time = 0
        memset(bytearray_start(self._guess_storage), 0, 2 * CONTEXTS)
        return b"".join([struct.pack("<3I", *map(len, parts[:3])), *parts])

    @cython.cfunc
    @cython.exceptval(check=False)
    def _is_full(self) -> cython.bint:
        size: uint64_t = self._runs.size + self._misses.size + self._numbers.size
        tables: uint64_t = len(self._edges.tables)
        numbers: uint64_t = max(self._edges.count, tables) + LONGEST_RUN
        return size + self._edges.section.size >= self._capacity or numbers >= EDGE_NUMBERS

    @cython.cfunc
    @cython.exceptval(check=False)
    def _piece_size(self, run: cython.pointer[Header]) -> uint64_t:
        return min(run[0].count - self._done, cython.cast(uint64_t, LONGEST_RUN))

    @cython.cfunc
    @cython.exceptval(check=False)
    def _new_numbers(self) -> cython.pointer[uint16_t]:
        return cython.cast(cython.pointer[uint16_t], self._numbers.start + self._numbers.size)

    @cython.cfunc
    def _add_piece(self, run: cython.pointer[Header], size: uint64_t) -> cython.bint:
        """Adds the run's next entries, once they are numbered. Returns whether that ends it."""
        kind: uint64_t = 0 if self.runs else RUN_HAS_THREAD
        if run[0].tid != self._tid or run[0].pid != self._pid:
            self._switch(run[0].pid, run[0].tid)
            kind = RUN_HAS_THREAD
        if run[0].flags & _STARTS and not self._done:
            kind |= RUN_STARTS
            self._position = run[0].addr
        elif not self._is_running:
            if not size:
                # The next run must still name its thread.
                self._switch(0, ~self._tid)
                return True
            kind |= RUN_STARTS
            self._position = self._first_source
        if run[0].flags & _STOPS and self._done + size == run[0].count:
            kind |= RUN_STOPS
        if run[0].flags & _CODE_32:
            kind |= RUN_IS_32_BIT
        self._thread_time = max(self._thread_time, run[0].time)
        out: _Section = self._runs
        out.put(kind | (run[0].flags & _MODE_MASK) << 3)
        out.put(size)
        out.put_signed(self._thread_time - self._time)
        if kind & RUN_HAS_THREAD:
            out.put(self._pid)
            out.put(self._tid)
        if kind & (RUN_HAS_THREAD | RUN_STARTS):
            out.put(self._position)
        if size:
            self._keep_unforeseen(size)
            self._position = self._last_target
        if kind & RUN_STOPS:
            out.put_signed(run[0].ip - self._position)
        self._is_running = not kind & RUN_STOPS
        self._time = self._thread_time
        self.earliest = min(self.earliest, self._time) if self.runs else self._time
        self.latest = max(self.latest, self._time)
        self.runs += 1
        self.branches += size
        self._done = (self._done + size) % run[0].count if size else 0
        return not self._done

    @cython.cfunc
    def _switch(self, pid: uint64_t, tid: uint64_t) -> cython.void:
        if self._is_running:
            self._positions[self._tid] = self._position
        self._thread_times[self._tid] = self._thread_time
        self._thread_time = self._thread_times.get(tid, 0)
        self._pid, self._tid = pid, tid
        self._is_running = tid in self._positions
        self._position = self._positions.pop(tid, 0)

    @cython.cfunc
    def _keep_unforeseen(self, size: uint64_t) -> cython.void:
        """Short loops are faster than one, whose loads would wait for its stores."""
        numbers = self._new_numbers()
        kept: uint64_t = 0
        first: uint64_t
        for first in range(0, size, 64):
            group: uint64_t = size - first if size - first < 64 else 64
            misses: uint64_t = self._guess(numbers + first, group)
            memcpy(self._misses.start + self._misses.size, cython.address(misses), 8)
            self._misses.size += (group + 7) >> 3
            while misses:
                numbers[kept] = numbers[first + trailing_zeros(misses)]
                kept += 1
                misses &= misses - 1
        self._numbers.size += 2 * kept

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _guess(self, numbers: cython.pointer[uint16_t], count: uint64_t) -> uint64_t:
        """A bit for each number, the first lowest, which is set if the guess was wrong."""
        guesses = cython.cast(cython.pointer[uint16_t], bytearray_start(self._guess_storage))
        history: uint64_t = self._history
        misses: uint64_t = 0
        index: uint64_t
        for index in range(count):
            number: uint64_t = numbers[index]
            guess = guesses + context_of(history)
            misses = misses >> 1 | cython.cast(uint64_t, guess[0] != number) << 63
            guess[0] = number
            history = history_after(history, number)
        self._history = history
        return misses >> (64 - count)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _hash(source: uint64_t, target: uint64_t) -> uint64_t:
    return ((source << 24) + target) * cython.cast(uint64_t, 0x9E3779B97F4A7C15)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _differs(slot: cython.pointer[Slot], entry: cython.pointer[Entry]) -> uint64_t:
    return (
        slot[0].source ^ entry[0].source
        | slot[0].target ^ entry[0].target
        | slot[0].flags ^ entry[0].flags
    )

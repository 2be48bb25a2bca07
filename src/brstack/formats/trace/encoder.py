# cython: boundscheck=False
# distutils: extra_compile_args = -funroll-loops
"""Packs runs into one chunk of a trace file. Only branches that it cannot predict take room."""

import cython
from cython.cimports.brstack.formats.trace.edges import (
    CONTEXTS,
    LONGEST_RUN,
    NUMBERS,
    RUN_HAS_THREAD,
    RUN_IS_32_BIT,
    RUN_STARTS,
    RUN_STOPS,
    SLOT_BITS,
    SLOTS,
    context_of,
    history_after,
    odd_sites,
    scrambled,
)
from cython.cimports.brstack.model.layout import Bytes, Entry, Header
from cython.cimports.brstack.stream.log_cursor import LogCursor, Site, cursor_at, entry_of
from cython.cimports.brstack.util.bits import (
    bytearray_start,
    bytes_start,
    prefetch,
    trailing_zeros,
    unlikely,
)
from cython.cimports.libc.stdint import int64_t, uint16_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcmp, memcpy, memset

from brstack.formats.trace.layout import SECTION_SIZES
from brstack.model.runs import CODE_32, MODE_MASK, STARTS, STOPS, RunBatch
from brstack.stream.logged import LoggedRuns

LARGEST_CHUNK = 1 << 21
_STARTS = cython.declare(uint64_t, STARTS)
_STOPS = cython.declare(uint64_t, STOPS)
_CODE_32 = cython.declare(uint64_t, CODE_32)
_MODE_MASK = cython.declare(uint64_t, MODE_MASK)
# A trace's last branch is found by decoding its whole chunk.
_MOST_BRANCHES = cython.declare(uint64_t, 1 << 23)
# More than one run can add to any section.
_SLACK = 32 * LONGEST_RUN
# Sets the word for an entry apart from that for any salted site.
_IS_HASH = cython.declare(uint64_t, 1 << 55)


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
        if value < 1 << 21:  # lengths are hard to predict, so the usual ones take no branch
            size: uint64_t = 1 + (value >= 1 << 7) + (value >= 1 << 14)
            word: uint32_t = value & 127 | (value & 127 << 7) << 1 | (value & 127 << 14) << 2
            word |= 0x8080 >> 24 - 8 * size
            memcpy(self.start + self.size, cython.address(word), 4)
            self.size += size
            return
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
    def take(self) -> memoryview:
        size, self.size = self.size, 0
        return memoryview(self.storage)[:size]


@cython.final
@cython.cclass
class _Numbering:
    """Numbers distinct words from 1. Its tables are small enough for the second cache."""

    count: uint64_t
    words: cython.pointer[uint64_t]
    # Numbers by hash. 0 marks a free slot.
    _slots: cython.pointer[uint16_t]
    _storage: bytearray

    def __init__(self) -> None:
        self._storage = bytearray(8 * NUMBERS + 2 * SLOTS)
        self.words = cython.cast(cython.pointer[uint64_t], bytearray_start(self._storage))
        self._slots = cython.cast(cython.pointer[uint16_t], self.words + NUMBERS)

    @cython.cfunc
    def clear(self) -> cython.void:
        if self.count:
            memset(self._slots, 0, 2 * SLOTS)
        self.count = 0

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def expect(self, word: uint64_t) -> cython.void:
        prefetch(self._slots + (scrambled(word) >> 64 - SLOT_BITS))

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def number_of(self, word: uint64_t) -> uint32_t:
        index: uint64_t = scrambled(word) >> 64 - SLOT_BITS
        number: uint32_t = self._slots[index]
        while number and self.words[number] != word:
            index = (index + 1) % SLOTS
            number = self._slots[index]
        if not number:
            self.count += 1
            self._slots[index] = number = self.count
            self.words[number] = word
        return number


@cython.final
@cython.cclass
class _ByteWriter:
    """Guesses each 64-bit word from those before it, and keeps the numbers of the unforeseen."""

    numbering: _Numbering
    # So many of the numbered words have been listed. The owner lists the rest.
    listed: uint64_t
    _words: _Section
    _misses: _Section
    _numbers: _Section
    _guess_storage: bytearray
    _context_storage: bytearray
    _history: uint64_t

    def __init__(self, capacity: int) -> None:
        self._words, self._misses, self._numbers = (_Section(capacity) for _ in range(3))
        self.numbering = _Numbering()
        self._guess_storage = bytearray(2 * CONTEXTS)
        self._context_storage = bytearray(4 * 64)

    @cython.cfunc
    @cython.exceptval(check=False)
    def size(self) -> uint64_t:
        return self._words.size + self._misses.size + self._numbers.size

    @cython.cfunc
    def take(self) -> list[memoryview]:
        self._history = self.listed = 0
        self.numbering.clear()
        memset(bytearray_start(self._guess_storage), 0, 2 * CONTEXTS)
        return [self._words.take(), self._misses.take(), self._numbers.take()]

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def list_next(self, stored: uint64_t) -> cython.void:
        """`stored` is what the decoder will get for the first word that is not listed."""
        self.listed += 1
        self._words.put(context_of(self.numbering.words[self.listed]))
        self._words.put(cython.cast(uint32_t, stored))
        self._words.put(stored >> 32)

    @cython.cfunc
    @cython.exceptval(check=False)
    def list_as_they_are(self) -> cython.void:
        while self.listed < self.numbering.count:
            self.list_next(self.numbering.words[self.listed + 1])

    @cython.cfunc
    @cython.exceptval(check=False)
    def add(self, words: cython.pointer[uint64_t], count: uint64_t, salt: uint64_t) -> cython.void:
        """`salt` keeps words apart that are alike but mean different things."""
        numbers = cython.cast(cython.pointer[uint16_t], self._numbers.start + self._numbers.size)
        guesses = cython.cast(cython.pointer[uint16_t], bytearray_start(self._guess_storage))
        contexts = cython.cast(cython.p_uint, bytearray_start(self._context_storage))
        kept: uint64_t = 0
        first: uint64_t
        for first in range(0, count, 64):
            group: uint64_t = count - first if count - first < 64 else 64
            misses: uint64_t = self._guess(words + first, group, salt, contexts)
            memcpy(self._misses.start + self._misses.size, cython.address(misses), 8)
            self._misses.size += (group + 7) >> 3
            rest: uint64_t = misses
            while rest:
                self.numbering.expect(words[first + trailing_zeros(rest)] ^ salt)
                rest &= rest - 1
            while misses:
                index: uint64_t = trailing_zeros(misses)
                numbers[kept] = self.numbering.number_of(words[first + index] ^ salt)
                guesses[contexts[index]] = numbers[kept]
                kept += 1
                misses &= misses - 1
        self._numbers.size += 2 * kept

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _guess(
        self,
        words: cython.pointer[uint64_t],
        count: uint64_t,
        salt: uint64_t,
        contexts: cython.p_uint,
    ) -> uint64_t:
        """A bit for each word, the first lowest, which is set if the guess was wrong.

        Guesses are mended only afterwards, or each load here would wait for the store before it.
        """
        guesses = cython.cast(cython.pointer[uint16_t], bytearray_start(self._guess_storage))
        known: cython.pointer[uint64_t] = self.numbering.words
        history: uint64_t = self._history
        misses: uint64_t = 0
        context: uint64_t
        index: uint64_t
        for index in range(count):
            prefetch(words + index + 512)  # a log comes from memory
            word: uint64_t = words[index] ^ salt
            contexts[index] = context = context_of(history)
            misses = misses >> 1 | cython.cast(uint64_t, known[guesses[context]] != word) << 63
            history = history_after(history, context_of(word))
        self._history = history
        return misses >> (64 - count)


@cython.final
@cython.cclass
class ChunkEncoder:
    """Packs runs into the chunks of a trace file.

    A chunk is full at about `capacity` bytes. A run that does not fit goes on in the next.
    """

    runs = cython.declare(uint64_t, visibility="readonly")
    branches = cython.declare(uint64_t, visibility="readonly")
    earliest = cython.declare(uint64_t, visibility="readonly")
    latest = cython.declare(uint64_t, visibility="readonly")
    # Each time that the chunk names a thread: its pid and tid, and the branches before.
    turns = cython.declare(list[tuple[int, int, int]], visibility="readonly")

    _capacity: uint64_t
    _runs: _Section
    _edges: _Section
    _edge_numbering: _Numbering
    _newest_target: uint64_t
    _pairs: _ByteWriter
    _targets: _ByteWriter
    _edge_storage: bytearray
    # A salt for each table of sites and its origins. Holding the table keeps its id its own.
    _salts: dict[tuple[int, bytes], tuple[int, bytearray]]
    # What the sites of the log in hand stand for.
    _sites: bytearray
    _origins: bytes
    _site_storage: bytearray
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
    # Of the entries that the streams have just taken.
    _first_source: uint64_t
    _last_target: uint64_t

    def __init__(self, capacity: int = LARGEST_CHUNK) -> None:
        self._capacity = capacity
        self._runs, self._edges = _Section(capacity), _Section(capacity)
        self._pairs, self._targets = _ByteWriter(capacity), _ByteWriter(capacity)
        self._edge_numbering, self._salts = _Numbering(), {}
        self._edge_storage = bytearray(NUMBERS * cython.sizeof(Entry))
        self._site_storage = bytearray(4 * LONGEST_RUN)
        self._positions, self._thread_times = {}, {}
        self.turns = []

    def add(self, batch: RunBatch, first: cython.Py_ssize_t) -> int:
        """Takes runs from `first` on, until the chunk is full. Returns where it stopped."""
        headers: Bytes = batch.headers
        entries: Bytes = batch.entries
        count: cython.Py_ssize_t = len(batch)
        header = cython.cast(cython.pointer[Header], cython.address(headers[0]))
        entry = cython.cast(cython.pointer[Entry], cython.address(entries[0]))
        site = cython.cast(cython.p_uint, bytearray_start(self._site_storage))
        index: uint64_t
        while first < count and not self._is_full():
            size: uint64_t = self._piece_size(header + first)
            piece = entry + (header[first].first + self._done)
            if size:
                for index in range(size):
                    site[index] = 2 * self._edge_number(piece + index)
                self._add_sites(site, size, 0)
                self._pairs.list_as_they_are()
                self._first_source, self._last_target = piece[0].source, piece[size - 1].target
            first += self._add_piece(header + first, size)
        return first

    def add_logged(self, runs: LoggedRuns, first: cython.Py_ssize_t) -> int:
        """As `add`, and several times as fast, since only the unforeseen sites are looked up."""
        header = cython.cast(cython.pointer[Header], bytes_start(runs.headers))
        count: cython.Py_ssize_t = len(runs.headers) // cython.sizeof(Header)
        address: cython.size_t = runs.address
        self._sites, self._origins = runs.sites, runs.origins
        # No site reaches its top byte.
        table: uint64_t = len(self._salts) + 1
        fresh = (table & 255) << 24 | table >> 8 << 56, self._sites
        salt: uint64_t = self._salts.setdefault((id(self._sites), self._origins), fresh)[0]
        while first < count and not self._is_full():
            size: uint64_t = self._piece_size(header + first)
            if size:
                self._add_log(cursor_at(address, header + first), size, salt)
            first += self._add_piece(header + first, size)
        return first

    def take(self) -> bytes:
        """The chunk's runs and branches, before compression. The next chunk starts afresh."""
        parts = [self._runs.take(), self._edges.take(), *self._pairs.take(), *self._targets.take()]
        self.runs = self.branches = self.earliest = self.latest = 0
        self._newest_target = self._time = 0
        self.turns = []
        self._edge_numbering.clear()
        self._salts.clear()
        return b"".join([SECTION_SIZES.pack(*map(len, parts)), *parts])

    @cython.cfunc
    @cython.exceptval(check=False)
    def _is_full(self) -> cython.bint:
        size: uint64_t = self._runs.size + self._edges.size
        size += self._pairs.size() + self._targets.size()
        tables: uint64_t = len(self._salts)
        words: uint64_t = max(self._pairs.numbering.count, self._targets.numbering.count)
        numbers: uint64_t = max(self._edge_numbering.count, tables, words)
        is_long: cython.bint = size >= self._capacity or self.branches >= _MOST_BRANCHES
        return is_long or numbers + LONGEST_RUN + 1 >= NUMBERS

    @cython.cfunc
    @cython.exceptval(check=False)
    def _piece_size(self, run: cython.pointer[Header]) -> uint64_t:
        return min(run[0].count - self._done, cython.cast(uint64_t, LONGEST_RUN))

    @cython.cfunc
    def _add_log(self, log: LogCursor, size: uint64_t, salt: uint64_t) -> cython.void:
        self._add_sites(log.site, size, salt)
        targets: uint64_t = odd_sites(log.site, size)
        self._targets.add(log.target, targets, 0)
        pairs: _ByteWriter = self._pairs
        sites = cython.cast(cython.pointer[Site], bytearray_start(self._sites))
        new = cython.cast(cython.p_uint, pairs.numbering.words)
        index: uint64_t
        for index in range(2 * pairs.listed + 2, 2 * pairs.numbering.count + 2):
            site: uint32_t = new[index] ^ salt >> 32 * (index & 1)
            self._edge_numbering.expect(site ^ salt)
            prefetch(sites + (site >> 1))
        while pairs.listed < pairs.numbering.count:
            word: uint64_t = pairs.numbering.words[pairs.listed + 1] ^ salt
            low: uint64_t = self._stored_site(word, salt)
            pairs.list_next(low | self._stored_site(word >> 32, salt) << 32)
        self._targets.list_as_they_are()
        last: uint32_t = log.site[size - 1]
        self._first_source = entry_of(log.site[0], 0, self._sites, self._origins).source
        target: uint64_t = log.target[targets - 1] if last & 1 else 0
        self._last_target = entry_of(last, target, self._sites, self._origins).target

    @cython.cfunc
    def _add_sites(self, site: cython.p_uint, size: uint64_t, salt: uint64_t) -> cython.void:
        self._pairs.add(cython.cast(cython.pointer[uint64_t], site), size // 2, salt)
        last: uint64_t = site[size - 1]
        self._pairs.add(cython.address(last), size & 1, salt)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _stored_site(self, site: uint32_t, salt: uint64_t) -> uint64_t:
        known: uint64_t = self._edge_numbering.count
        number: uint32_t = self._edge_numbering.number_of(site ^ salt)
        if number > known:
            entry: Entry = entry_of(site, 0, self._sites, self._origins)
            entry.target = entry.source if site & 1 else entry.target
            self._list_edge(cython.address(entry))
        return 2 * number | site & 1

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _edge_number(self, entry: cython.pointer[Entry]) -> uint32_t:
        """An entry's word is a hash of it, and the next one up if another entry has that."""
        edges = cython.cast(cython.pointer[Entry], bytearray_start(self._edge_storage))
        word: uint64_t = scrambled(scrambled(entry[0].source) ^ entry[0].flags) + entry[0].target
        while True:
            known: uint64_t = self._edge_numbering.count
            number: uint32_t = self._edge_numbering.number_of(word | _IS_HASH)
            if unlikely(number > known):
                edges[number] = entry[0]
                self._list_edge(entry)
            if not memcmp(edges + number, entry, cython.sizeof(Entry)):
                return number
            word += 1

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _list_edge(self, entry: cython.pointer[Entry]) -> cython.void:
        self._edges.put_signed(entry[0].source - self._newest_target)
        self._edges.put_signed(entry[0].target - entry[0].source)
        self._edges.put(entry[0].flags)
        self._newest_target = entry[0].target

    @cython.cfunc
    def _add_piece(self, run: cython.pointer[Header], size: uint64_t) -> cython.bint:
        """Adds the run's next entries, once the streams have them. Returns whether that ends it."""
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
            self.turns.append((self._pid, self._tid, self.branches))
        if kind & (RUN_HAS_THREAD | RUN_STARTS):
            out.put(self._position)
        if size:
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

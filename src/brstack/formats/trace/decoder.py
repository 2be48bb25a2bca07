# cython: boundscheck=False
"""Unpacks one chunk of a trace file, by repeating the predictions that the encoder made."""

import cython
from cython.cimports.brstack.formats.trace.edges import (
    CONTEXTS,
    LONGEST_RUN,
    NUMBERS,
    RUN_HAS_THREAD,
    RUN_IS_32_BIT,
    RUN_STARTS,
    RUN_STOPS,
    odd_sites,
)
from cython.cimports.brstack.formats.trace.group import Group, next_word
from cython.cimports.brstack.model.layout import Entry, Header
from cython.cimports.brstack.stream.log_cursor import LogCursor, cursor_at, expand
from cython.cimports.brstack.util.bits import (
    bytearray_start,
    bytearray_words,
    bytes_start,
    count_ones,
    new_bytes,
)
from cython.cimports.libc.stdint import uint16_t, uint64_t
from cython.cimports.libc.string import memcpy, memset

from brstack.formats.trace.layout import SECTION_SIZES
from brstack.model.errors import FormatError
from brstack.model.runs import ABSENT, CODE_32, CONTIGUOUS, STARTS, STOPS, TRACED, RunBatch

_STARTS = cython.declare(uint64_t, STARTS)
_STOPS = cython.declare(uint64_t, STOPS)
_CODE_32 = cython.declare(uint64_t, CODE_32)
# Marks a run whose `addr` was stored, until the others have been given theirs.
_HAS_ADDR = cython.declare(uint64_t, 1 << 62)
_ALWAYS = cython.declare(uint64_t, TRACED | CONTIGUOUS)
# A batch of this size stays in the processor's second cache.
_BATCH_ENTRIES = cython.declare(uint64_t, 1 << 14)
_BATCH_RUNS = cython.declare(uint64_t, 1 << 10)


@cython.final
@cython.cclass
class _Cursor:
    data: bytes
    start: cython.p_uchar
    at: uint64_t
    end: uint64_t

    def __init__(self, data: bytes) -> None:
        # The loops read a word ahead.
        self.data, self.end = data + bytes(8), len(data)
        self.start = cython.cast(cython.p_uchar, bytes_start(self.data))

    @cython.cfunc
    def skip(self, size: uint64_t) -> cython.p_uchar:
        if size > self.end - self.at:
            raise FormatError("a section ends too soon")
        self.at += size
        return self.start + (self.at - size)

    def take(self, size: uint64_t) -> bytes:
        return self.skip(size)[:size]

    @cython.cfunc
    def get(self) -> uint64_t:
        value: uint64_t = 0
        shift: uint64_t
        for shift in range(0, 64, 7):
            byte: uint64_t = self.skip(1)[0]
            value |= (byte & 127) << shift
            if byte < 128:
                break
        return value

    @cython.cfunc
    def get_signed(self) -> uint64_t:
        value: uint64_t = self.get()
        return value >> 1 ^ (0 - (value & 1))


@cython.final
@cython.cclass
class _ByteReader:
    _misses: _Cursor
    _numbers: _Cursor
    # Words and their tags have room for any number that a file can hold.
    _word_storage: bytearray
    _tag_storage: bytearray
    _guess_storage: bytearray
    _mend_storage: bytearray
    _history: uint64_t

    def __init__(self) -> None:
        self._word_storage, self._tag_storage = bytearray(8 * NUMBERS), bytearray(2 * NUMBERS)
        self._mend_storage = bytearray(8 * 64)

    def load(self, words: _Cursor, misses: _Cursor, numbers: _Cursor) -> None:
        self._misses, self._numbers = misses, numbers
        self._guess_storage, self._history = bytearray(4 * CONTEXTS), 0
        word = cython.cast(cython.pointer[uint64_t], bytearray_start(self._word_storage))
        tag = cython.cast(cython.pointer[uint16_t], bytearray_start(self._tag_storage))
        number: uint64_t = 1
        while words.at < words.end and number < NUMBERS:
            tag[number] = words.get()
            word[number] = words.get()
            word[number] |= words.get() << 32
            number += 1

    @cython.cfunc
    @cython.inline
    def begin(self, left: uint64_t) -> Group:
        """The next group, of a run that has so many words left."""
        group = cython.declare(Group)
        group.size, group.history = left if left < 64 else 64, self._history
        misses: uint64_t = 0
        memcpy(cython.address(misses), self._misses.skip((group.size + 7) >> 3), 8)
        group.misses = misses << (64 - group.size) >> (64 - group.size) if left else 0
        stored: cython.p_uchar = self._numbers.skip(2 * count_ones(group.misses))
        group.stored = cython.cast(cython.pointer[uint16_t], stored)
        group.mend = bytearray_words(self._mend_storage)
        group.guesses = cython.cast(cython.p_uint, bytearray_start(self._guess_storage))
        group.tags = cython.cast(cython.pointer[uint16_t], bytearray_start(self._tag_storage))
        group.words = bytearray_words(self._word_storage)
        return group

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def end(self, group: Group) -> cython.void:
        mend: cython.pointer[uint64_t] = bytearray_words(self._mend_storage)
        while mend != group.mend:
            group.guesses[mend[0] >> 32] = mend[0]
            mend += 1
        self._history = group.history


@cython.final
@cython.cclass
class ChunkDecoder:
    """Turns a trace file's chunks back into batches of runs.

    `running` holds the threads that are in the middle of a stretch, and is kept up to date.
    """

    runs = cython.declare(uint64_t, visibility="readonly")
    # The chunk's table of entries, and each run's sites and then its targets: see log_cursor.pxd.
    edges = cython.declare(bytearray, visibility="readonly")
    log = cython.declare(bytearray, visibility="readonly")
    _runs: _Cursor
    _pairs: _ByteReader
    _targets: _ByteReader
    _header_storage: bytearray
    _run: Header
    _entries: uint64_t
    _running: set[int]

    def __init__(self, running: set[int]) -> None:
        self._running = running
        self._pairs, self._targets = _ByteReader(), _ByteReader()
        self.log = bytearray((4 + 8) * (_BATCH_ENTRIES + LONGEST_RUN) + 4 * _BATCH_RUNS + 8)
        self.edges = bytearray(NUMBERS * cython.sizeof(Entry))
        self._header_storage = bytearray(_BATCH_RUNS * cython.sizeof(Header))

    def load(self, data: bytes) -> None:
        whole = _Cursor(data)
        sizes = SECTION_SIZES.unpack(whole.take(SECTION_SIZES.size))
        self._runs, edges, *streams = (_Cursor(whole.take(size)) for size in sizes)
        self._pairs.load(*streams[:3])
        self._targets.load(*streams[3:])
        self.runs = 0
        memset(cython.address(self._run), 0, cython.sizeof(Header))
        self._run.cpu = self._run.hw_index = ABSENT
        self._read_edges(edges)

    def read(self, last_run: uint64_t) -> RunBatch:
        """The next runs, until `runs` reaches `last_run` or the batch is large."""
        headers: bytes = self.read_packed(last_run)
        run = cython.cast(cython.pointer[Header], bytes_start(headers))
        storage = new_bytes(cython.NULL, self._entries * cython.sizeof(Entry))
        entry = cython.cast(cython.pointer[Entry], bytes_start(storage))
        total: uint64_t = 0
        for _ in range(len(headers) // cython.sizeof(Header)):
            expand(entry + total, self._cursor(run), run[0].count, self.edges)
            run[0].first, run[0].chain_first = total, 0
            total += run[0].count
            run += 1
        return RunBatch(headers, storage)

    def read_packed(self, last_run: uint64_t) -> bytes:
        """As `read`, but only the headers. The branches stay in `log`, until the next call."""
        runs = cython.cast(cython.pointer[Header], bytearray_start(self._header_storage))
        position: uint64_t = self._run.ip
        count: uint64_t = 0
        self._entries = 0
        while self.runs < last_run and count < _BATCH_RUNS and self._entries < _BATCH_ENTRIES:
            self._read_header()
            runs[count] = self._run
            self._entries += self._run.count
            count += 1
            self.runs += 1
        self._read_logs(runs, count)
        index: uint64_t
        for index in range(count):
            position = self._place(runs + index, position)
        self._run.ip = position
        return new_bytes(cython.cast(cython.p_char, runs), count * cython.sizeof(Header))

    @cython.cfunc
    def _read_edges(self, edges: _Cursor) -> cython.void:
        edge = cython.cast(cython.pointer[Entry], bytearray_start(self.edges))
        number: uint64_t = 1
        while edges.at < edges.end and number < NUMBERS:
            edge[number].source = edge[number - 1].target + edges.get_signed()
            edge[number].target = edge[number].source + edges.get_signed()
            edge[number].flags = edges.get()
            number += 1

    @cython.cfunc
    def _read_header(self) -> cython.void:
        run = cython.address(self._run)
        kind: uint64_t = self._runs.get()
        run[0].period = run[0].count = self._runs.get()
        if run[0].count > LONGEST_RUN:
            raise FormatError("a run is too long")
        run[0].time += self._runs.get_signed()
        run[0].flags = _ALWAYS | kind >> 3 & 7 | (_CODE_32 if kind & RUN_IS_32_BIT else 0)
        if kind & RUN_HAS_THREAD:
            run[0].pid = self._runs.get()
            run[0].tid = self._runs.get()
        if kind & (RUN_HAS_THREAD | RUN_STARTS):
            run[0].flags |= _HAS_ADDR
            run[0].addr = self._runs.get()
            # The stretch may have begun in a chunk that was dropped or skipped.
            if kind & RUN_STARTS or run[0].tid not in self._running:
                run[0].flags |= _STARTS
                self._running.add(run[0].tid)
        run[0].ip = 0
        if kind & RUN_STOPS:
            run[0].ip = self._runs.get_signed()
            run[0].flags |= _STOPS
            self._running.discard(run[0].tid)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _cursor(self, run: cython.pointer[Header]) -> LogCursor:
        return cursor_at(cython.cast(cython.size_t, bytearray_start(self.log)), run)

    @cython.cfunc
    def _read_logs(self, runs: cython.pointer[Header], count: uint64_t) -> cython.void:
        """Reads each run's sites beside the targets of the run before, whose number is known."""
        log: cython.pointer[uint64_t] = bytearray_words(self.log)
        end: uint64_t = 0
        targets: uint64_t = 0
        index: uint64_t
        for index in range(count):
            size: uint64_t = runs[index].count
            pairs = log + (end + targets)
            self._read_words(pairs, size // 2, log + end, targets)
            self._read_words(pairs + size // 2, size & 1, log, 0)
            runs[index].first = 8 * (end + targets)
            end += targets + (size + 1) // 2
            targets = odd_sites(cython.cast(cython.p_uint, pairs), size)
            runs[index].chain_first, runs[index].chain_count = 8 * end, targets
        self._read_words(log, 0, log + end, targets)

    @cython.cfunc
    def _read_words(
        self,
        pair: cython.pointer[uint64_t],
        pairs: uint64_t,
        target: cython.pointer[uint64_t],
        targets: uint64_t,
    ) -> cython.void:
        """Each word waits for the load of the one before it, so two streams are as quick as one."""
        while pairs or targets:
            one: Group = self._pairs.begin(pairs)
            other: Group = self._targets.begin(targets)
            both: uint64_t = min(one.size, other.size)
            index: uint64_t
            for index in range(both):
                pair[index] = next_word(cython.address(one))
                target[index] = next_word(cython.address(other))
            for index in range(both, one.size):
                pair[index] = next_word(cython.address(one))
            for index in range(both, other.size):
                target[index] = next_word(cython.address(other))
            self._pairs.end(one)
            self._targets.end(other)
            pair, pairs = pair + one.size, pairs - one.size
            target, targets = target + other.size, targets - other.size

    @cython.cfunc
    def _place(self, run: cython.pointer[Header], position: uint64_t) -> uint64_t:
        """Takes the position that the run before reached, and gives this run's."""
        position = run[0].addr if run[0].flags & _HAS_ADDR else position
        run[0].addr, run[0].flags = position, run[0].flags & ~_HAS_ADDR
        if run[0].count:
            log = self._cursor(run)
            last = cython.declare(Entry)
            log.site += run[0].count - 1
            log.target += run[0].chain_count - (log.site[0] & 1)
            expand(cython.address(last), log, 1, self.edges)
            position = last.target
        run[0].ip += position  # until here, a distance
        run[0].chain_count = 0
        return position

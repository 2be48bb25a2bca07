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
    context_of,
    history_after,
    odd_sites,
)
from cython.cimports.brstack.model.layout import Entry, Header
from cython.cimports.brstack.stream.log_cursor import LogCursor, expand
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start, count_ones, new_bytes
from cython.cimports.libc.stdint import uint16_t, uint32_t, uint64_t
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
    # Each guess has a tag above its number.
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
    def read(self, output: cython.pointer[uint64_t], count: uint64_t) -> cython.void:
        words = cython.cast(cython.pointer[uint64_t], bytearray_start(self._word_storage))
        tags = cython.cast(cython.pointer[uint16_t], bytearray_start(self._tag_storage))
        guesses = cython.cast(cython.p_uint, bytearray_start(self._guess_storage))
        mends = cython.cast(cython.pointer[uint64_t], bytearray_start(self._mend_storage))
        history: uint64_t = self._history
        while count:
            group: uint64_t = count if count < 64 else 64
            misses: uint64_t = 0
            memcpy(cython.address(misses), self._misses.skip((group + 7) >> 3), 8)
            misses = misses << (64 - group) >> (64 - group)
            stored = cython.cast(
                cython.pointer[uint16_t], self._numbers.skip(2 * count_ones(misses))
            )
            missed: uint64_t = 0
            index: uint64_t
            for index in range(group):
                context: uint64_t = context_of(history)
                guess: uint32_t
                if misses & 1:
                    guess = cython.cast(uint32_t, tags[stored[missed]]) << 16 | stored[missed]
                    mends[missed] = context << 32 | guess
                    missed += 1
                else:
                    guess = guesses[context]
                misses >>= 1
                output[index] = words[guess & 0xFFFF]
                history = history_after(history, guess >> 16)
            for index in range(missed):
                guesses[mends[index] >> 32] = mends[index]
            output += group
            count -= group
        self._history = history


@cython.final
@cython.cclass
class ChunkDecoder:
    """Turns a trace file's chunks back into batches of runs.

    `running` holds the threads that are in the middle of a stretch, and is kept up to date.
    """

    runs = cython.declare(uint64_t, visibility="readonly")
    # The chunk's table of entries, and one run's sites and then its targets: see log_cursor.pxd.
    edges = cython.declare(bytearray, visibility="readonly")
    log = cython.declare(bytearray, visibility="readonly")
    _runs: _Cursor
    _pairs: _ByteReader
    _targets: _ByteReader
    _header_storage: bytearray
    _run: Header
    _running: set[int]

    def __init__(self, running: set[int]) -> None:
        self._running = running
        self._pairs, self._targets = _ByteReader(), _ByteReader()
        self.log = bytearray((4 + 8) * LONGEST_RUN + 8)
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
        headers = cython.cast(cython.pointer[Header], bytearray_start(self._header_storage))
        count: uint64_t = 0
        total: uint64_t = 0
        position: uint64_t = self._run.ip
        while self.runs < last_run and count < _BATCH_RUNS and total < _BATCH_ENTRIES:
            self._read_header()
            headers[count] = self._run
            headers[count].first = total
            total += self._run.count
            count += 1
            self.runs += 1
        storage = new_bytes(cython.NULL, total * cython.sizeof(Entry))
        entry = cython.cast(cython.pointer[Entry], bytes_start(storage))
        index: uint64_t
        for index in range(count):
            run = headers + index
            position = self._read_log(run, position)
            expand(entry + run[0].first, self._cursor(), run[0].count, self.edges)
        self._run.ip = position
        return RunBatch(bytes(self._header_storage[: count * cython.sizeof(Header)]), storage)

    def read_packed(self) -> bytes:
        """The next run's header. Its branches stay in `log`, until the next run is read."""
        position: uint64_t = self._run.ip
        self._read_header()
        self.runs += 1
        run: Header = self._run
        self._run.ip = self._read_log(cython.address(run), position)
        run.first, run.chain_first = 0, 4 * LONGEST_RUN
        return new_bytes(cython.cast(cython.p_char, cython.address(run)), cython.sizeof(Header))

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
    def _cursor(self) -> LogCursor:
        pairs = cython.cast(cython.pointer[uint64_t], bytearray_start(self.log))
        return LogCursor(cython.cast(cython.p_uint, pairs), pairs + LONGEST_RUN // 2)

    @cython.cfunc
    def _read_log(self, run: cython.pointer[Header], position: uint64_t) -> uint64_t:
        """Takes the position that the run before reached, and gives this run's."""
        position = run[0].addr if run[0].flags & _HAS_ADDR else position
        run[0].addr, run[0].flags = position, run[0].flags & ~_HAS_ADDR
        size: uint64_t = run[0].count
        if size:
            log = self._cursor()
            pairs = cython.cast(cython.pointer[uint64_t], log.site)
            self._pairs.read(pairs, size // 2)
            self._pairs.read(pairs + size // 2, size & 1)
            targets: uint64_t = odd_sites(log.site, size)
            self._targets.read(log.target, targets)
            last = cython.declare(Entry)
            log.site += size - 1
            log.target += targets - (log.site[0] & 1)
            expand(cython.address(last), log, 1, self.edges)
            position = last.target
        run[0].ip += position  # until here, a distance
        return position

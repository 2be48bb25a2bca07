# cython: boundscheck=False, infer_types=True
"""Holds perf's records where they were read, uncopied, while they are put in time order.

A ticket (see stream/order.py) names a record by its buffer's slot and its offset there.
"""

from collections.abc import Callable, Iterable

import cython
from cython.cimports.brstack.formats.perf_data.words import Located, word_at
from cython.cimports.brstack.model.layout import Bytes
from cython.cimports.brstack.util.bits import bytearray_start, bytearray_words, new_bytes, prefetch
from cython.cimports.libc.stdint import int64_t, uint64_t

from brstack.formats.perf_data.abi import Record, Sample
from brstack.formats.perf_data.attr import Attr
from brstack.formats.perf_data.samples import BATCH_RUNS, SampleDecoder
from brstack.model.runs import ABSENT, Buffer, RunBatch

_SAMPLE = cython.declare(uint64_t, Record.SAMPLE)
_FIRST_TOOL_RECORD = cython.declare(uint64_t, Record.ATTR)
_ABSENT = cython.declare(uint64_t, ABSENT)
_HALF = cython.declare(uint64_t, 0xFFFFFFFF)
# A batch and what is made from it should stay in the processor's cache.
BATCH_BYTES = 300_000


@cython.final
@cython.cclass
class RecordBuffer:
    """Some bytes of records. `on_done` is called once no ticket or reader needs them."""

    _view: Bytes
    _start: cython.p_const_uchar
    _size: int64_t
    _slot: uint64_t
    _users: int64_t
    _on_done: Callable[[], None]


@cython.final
@cython.cclass
class RecordStore:
    """The records that have been read and not yet decoded.

    Makes tickets, and turns them back into batches of runs or other records' bytes.
    """

    counts = cython.declare(dict[int, int], visibility="readonly")
    samples_seen = cython.declare(int64_t, visibility="readonly")
    _samples: SampleDecoder
    _big: cython.bint
    _wanted_types: uint64_t
    _is_timed: cython.bint
    # Words are counted from a sample's start, and back from the end of any other record.
    _id_word: int64_t
    _trailing_id_word: int64_t
    # Two numbers for each event: the words of those two kinds that hold the time.
    _time_words: bytearray
    _event_count: int64_t
    _by_id: dict[int, int]
    _recent_id: uint64_t
    _recent_event: int64_t
    _buffers: list[RecordBuffer | None]
    _free_slots: list[int]
    _located: bytearray

    def __init__(self, big_endian: bool, wanted_types: Iterable[int]) -> None:
        self.counts, self._by_id = {}, {}
        self._samples = SampleDecoder(big_endian, self._by_id)
        self._big = big_endian
        self._wanted_types = sum(1 << kind for kind in {*wanted_types, Record.SAMPLE})
        self._buffers, self._free_slots = [], []
        self._time_words = bytearray()
        self._located = bytearray(BATCH_RUNS * cython.sizeof(Located))

    @property
    def samples_skipped(self) -> int:
        return self._samples.skipped

    def add_event(self, attr: Attr, ids: Iterable[int]) -> None:
        if not self._event_count:
            self._is_timed = bool(attr.sample_id_type)
            identifier = Sample.IDENTIFIER if attr.sample_type & Sample.IDENTIFIER else Sample.ID
            self._id_word = attr.word_of(identifier)
            self._trailing_id_word = attr.trailing_word_of(identifier)
        self._time_words += bytes(16)
        words = self._time_words_of(self._event_count)
        words[0], words[1] = attr.word_of(Sample.TIME), attr.trailing_word_of(Sample.TIME)
        self._by_id.update(dict.fromkeys(ids, self._event_count))
        self._samples.add_event(attr)
        self._event_count += 1

    def open(self, data: Buffer, on_done: Callable[[], None]) -> RecordBuffer:
        buffer: RecordBuffer = RecordBuffer()
        buffer._view = data
        buffer._start = cython.address(buffer._view[0])
        buffer._size = len(data)
        buffer._users = 1
        buffer._on_done = on_done
        if not self._free_slots:
            self._free_slots.append(len(self._buffers))
            self._buffers.append(None)
        buffer._slot = self._free_slots.pop()
        self._buffers[buffer._slot] = buffer
        return buffer

    @cython.ccall
    def let_go(self, buffer: RecordBuffer) -> cython.void:
        buffer._users -= 1
        if not buffer._users:
            self._buffers[buffer._slot] = None
            self._free_slots.append(buffer._slot)
            buffer._on_done()

    def scan(self, buffer: RecordBuffer, at: int64_t) -> tuple[int, bytearray]:
        """Makes tickets up to a record that is not whole, or is the tool's. Gives its offset."""
        tickets = bytearray()
        count: int64_t = 0
        while at + 8 <= buffer._size:
            record = buffer._start + at
            word = self._header(record)
            kind: uint64_t = word & _HALF
            size: int64_t = word >> 48
            if size < 8 or at + size > buffer._size or kind >= _FIRST_TOOL_RECORD:
                break
            # Samples are mostly of one size, so this is where a later header will be.
            prefetch(record + 24 * size)
            prefetch(record + 24 * size + 24)
            if kind == _SAMPLE:
                self.samples_seen += 1
            else:
                self.counts[kind] = self.counts.get(kind, 0) + 1
            if self._wanted_types >> kind & 1:
                if count * 16 == len(tickets):
                    tickets += bytes(len(tickets) + 256)
                words = bytearray_words(tickets)
                words[2 * count] = self._time(record, kind, size // 8)
                words[2 * count + 1] = buffer._slot << 32 | at
                count += 1
            at += size
        buffer._users += count
        del tickets[count * 16 :]
        return at, tickets

    def take(self, tickets: bytearray, leave_empty: bool) -> RunBatch | tuple[int, bytes] | None:
        """Uses up the first tickets: some samples, or one other record with its event's index.

        With `leave_empty`, samples are passed over, and their batch has no runs.
        """
        words = bytearray_words(tickets)
        located = cython.cast(cython.pointer[Located], bytearray_start(self._located))
        most: int64_t = min(len(tickets) // 16, BATCH_RUNS)
        room: int64_t = BATCH_BYTES
        count: int64_t = 0
        while count < most and room > 0:
            buffer = self._buffer(words[2 * count + 1])
            at: int64_t = words[2 * count + 1] & _HALF
            record = buffer._start + at
            word = self._header(record)
            prefetch(record + 12 * (word >> 48))
            prefetch(record + 12 * (word >> 48) + 56)
            # A mapped file may have changed since it was scanned.
            size: int64_t = min(cython.cast(int64_t, word >> 48), buffer._size - at)
            event = self._event_of(record, word & _HALF, size // 8)
            if word & _HALF != _SAMPLE:
                if count:
                    break
                contents = new_bytes(cython.cast(cython.p_char, record), size)
                self._use_up(tickets, 1)
                return event, contents
            located[count].record, located[count].size = record, size
            located[count].mode, located[count].event = word >> 32 & 7, event
            count, room = count + 1, room - size
        count, batch = self._samples.decode(self._located, count, leave_empty)
        self._use_up(tickets, count)
        return batch

    @cython.cfunc
    @cython.exceptval(-1)
    def _use_up(self, tickets: bytearray, count: int64_t) -> cython.int:
        words = bytearray_words(tickets)
        at: int64_t
        for at in range(count):
            buffer = self._buffer(words[2 * at + 1])
            if buffer._users > 1:
                buffer._users -= 1
            else:
                self.let_go(buffer)
        del tickets[: count * 16]
        return 0

    @cython.cfunc
    @cython.inline
    def _buffer(self, reference: uint64_t) -> RecordBuffer:
        return cython.cast(RecordBuffer, self._buffers[reference >> 32])

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _header(self, record: cython.p_const_uchar) -> uint64_t:
        """A record's type, misc and size, in that order from the low end."""
        word = word_at(record, 0, self._big)
        return word >> 32 | (word >> 16 & 0xFFFF) << 32 | word << 48 if self._big else word

    @cython.cfunc
    @cython.inline
    @cython.exceptval(-2)
    def _event_of(self, record: cython.p_const_uchar, kind: uint64_t, words: int64_t) -> int64_t:
        """-1 for a sample of an unknown event. Any other such record counts as the first's."""
        if self._event_count < 2:
            return self._event_count - 1
        at: int64_t = self._id_word if kind == _SAMPLE else words - self._trailing_id_word
        event_id: uint64_t = word_at(record, at, self._big) if 0 < at < words else 0
        if event_id != self._recent_id:
            event: int64_t = self._by_id.get(event_id, -1) if event_id else 0
            if event < 0:
                return -1 if kind == _SAMPLE else 0
            self._recent_id, self._recent_event = event_id, event
        return self._recent_event

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _time_words_of(self, event: int64_t) -> cython.pointer[int64_t]:
        return cython.cast(cython.pointer[int64_t], bytearray_start(self._time_words)) + 2 * event

    @cython.cfunc
    @cython.inline
    @cython.exceptval(-1, check=True)
    def _time(self, record: cython.p_const_uchar, kind: uint64_t, words: int64_t) -> uint64_t:
        event = self._event_of(record, kind, words)
        if event < 0 or not self._is_timed:
            return 0
        places = self._time_words_of(event)
        at: int64_t = places[0] if kind == _SAMPLE else words - places[1]
        time: uint64_t = word_at(record, at, self._big) if 0 < at < words else 0
        return 0 if time == _ABSENT else time

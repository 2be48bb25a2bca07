# cython: boundscheck=False, infer_types=True
"""The two passes over the kernel's records: one finds their times, one decodes the samples.

Records stay where they were read, in segments. A ticket (see stream/order.py) names one by its
segment's slot and its offset there.
"""

from collections.abc import Callable, Iterable

import cython
from cython.cimports.brstack.model.bits import (
    HOST_IS_BIG_ENDIAN,
    bytearray_start,
    bytes_start,
    count_ones,
    new_bytes,
    prefetch,
    swap_bytes,
)
from cython.cimports.brstack.model.layout import Bytes, Entry, Header
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcpy, memset

from brstack.formats.perf_data.abi import ReadFormat, Record, Sample
from brstack.formats.perf_data.attr import Attr
from brstack.model.filters import BranchFilter, keeps_every_branch
from brstack.model.runs import ABSENT, CONTIGUOUS, Buffer, RunBatch

_SAMPLE = cython.declare(uint64_t, Record.SAMPLE)
_FIRST_TOOL_RECORD = cython.declare(uint64_t, Record.ATTR)
_ABSENT = cython.declare(uint64_t, ABSENT)
_HALF = cython.declare(uint64_t, 0xFFFFFFFF)
_NOWHERE = cython.declare(int64_t, -1)

# A batch and what is made from it should stay in the processor's cache.
_BATCH_ENTRIES = cython.declare(uint64_t, 12_000)
_BATCH_RUNS = cython.declare(int64_t, 1024)
# One sample becomes a run for each event whose count it carries, and a record holds this many.
_RUN_CAPACITY = cython.declare(int64_t, 1024 + 4096)
# While a batch is gathered, each run has words for: its entries' address, its call chain's
# address, its counters' address, its weight and its data source.
_NOTES = cython.declare(int64_t, 5)


@cython.final
@cython.cclass
class Segment:
    """Some bytes of records. `on_done` is called once no ticket or reader needs them."""

    data = cython.declare(object, visibility="readonly")
    _view: Bytes
    _start: cython.p_const_uchar
    _size: int64_t
    _slot: uint64_t
    _users: int64_t
    _on_done: Callable[[], None]


@cython.final
@cython.cclass
class _Layout:
    """Where one event's fields lie, in words from the record's start, or _NOWHERE."""

    index: uint64_t
    run_flags: uint64_t
    fixed_period: uint64_t
    ip: int64_t
    tid: int64_t
    time: int64_t
    addr: int64_t
    cpu: int64_t
    period: int64_t
    variable: int64_t
    # In words back from the end of a record that is not a sample.
    trailing_time: int64_t
    has_counts: cython.bint
    counts_are_grouped: cython.bint
    count_times: int64_t
    count_size: int64_t
    count_has_id: cython.bint
    has_chain: cython.bint
    has_raw: cython.bint
    has_branches: cython.bint
    has_hw_index: cython.bint
    has_counters: cython.bint
    user_registers: int64_t
    has_user_stack: cython.bint
    has_weight: cython.bint
    has_data_source: cython.bint

    def __init__(self, index: int, attr: Attr) -> None:
        fields, counts = attr.sample_type, attr.read_format
        branches = BranchFilter(attr.branch_sample_type)
        self.index = index
        self.run_flags = CONTIGUOUS if keeps_every_branch(branches) else 0
        self.fixed_period = attr.rate
        self.ip, self.tid, self.time, self.addr, self.cpu, self.period = map(
            attr.word_of,
            (Sample.IP, Sample.TID, Sample.TIME, Sample.ADDR, Sample.CPU, Sample.PERIOD),
        )
        self.variable = attr.fixed_words
        self.trailing_time = attr.trailing_word_of(Sample.TIME)
        self.has_counts = bool(fields & Sample.READ)
        self.counts_are_grouped = bool(counts & ReadFormat.GROUP)
        self.count_times = count_ones(counts & ReadFormat.TIMES)
        self.count_size = 1 + count_ones(counts & (ReadFormat.ID | ReadFormat.LOST))
        self.count_has_id = bool(counts & ReadFormat.ID)
        self.has_chain = bool(fields & Sample.CALLCHAIN)
        self.has_raw = bool(fields & Sample.RAW)
        self.has_branches = bool(fields & Sample.BRANCH_STACK)
        self.has_hw_index = BranchFilter.HW_INDEX in branches
        self.has_counters = self.has_branches and BranchFilter.COUNTER in branches
        has_registers = fields & Sample.REGS_USER
        self.user_registers = count_ones(attr.user_registers) if has_registers else _NOWHERE
        self.has_user_stack = bool(fields & Sample.STACK_USER)
        self.has_weight = bool(fields & Sample.WEIGHTS)
        self.has_data_source = bool(fields & Sample.DATA_SRC)


@cython.final
@cython.cclass
class RecordStore:
    """Holds segments, and turns tickets back into batches of runs or other records' bytes."""

    counts = cython.declare(dict[int, int], visibility="readonly")
    samples_seen = cython.declare(int64_t, visibility="readonly")
    samples_skipped = cython.declare(int64_t, visibility="readonly")
    _big_endian: cython.bint
    _swap: cython.bint
    _wanted_types: uint64_t
    _is_timed: cython.bint
    _id_word: int64_t
    _trailing_id_word: int64_t
    _any_counters: cython.bint
    _any_accesses: cython.bint
    _layouts: list[_Layout]
    _event_count: int64_t
    _by_id: dict[int, _Layout]
    _last_counts: dict[int, int]
    _recent_id: uint64_t
    _recent_layout: _Layout
    _segments: list[Segment | None]
    _free_slots: list[int]
    _headers: bytes
    _notes: bytes
    _runs: int64_t
    _entries: uint64_t
    _links: uint64_t

    def __init__(self, big_endian: bool, wanted_types: Iterable[int]) -> None:
        self.counts = {}
        self._big_endian = big_endian
        self._swap = self._big_endian != HOST_IS_BIG_ENDIAN
        self._wanted_types = sum(1 << kind for kind in {*wanted_types, Record.SAMPLE})
        self._layouts, self._by_id, self._last_counts = [], {}, {}
        self._segments, self._free_slots = [], []
        self._headers = new_bytes(cython.NULL, _RUN_CAPACITY * cython.sizeof(Header))
        self._notes = new_bytes(cython.NULL, _RUN_CAPACITY * _NOTES * 8)

    def add_event(self, attr: Attr) -> None:
        layout: _Layout = _Layout(len(self._layouts), attr)
        if not self._layouts:
            self._recent_layout = layout
            self._is_timed = bool(attr.sample_id_type)
            identifier = Sample.IDENTIFIER if attr.sample_type & Sample.IDENTIFIER else Sample.ID
            self._id_word = attr.word_of(identifier)
            self._trailing_id_word = attr.trailing_word_of(identifier)
        self._layouts.append(layout)
        self._event_count += 1
        self._any_counters |= layout.has_counters
        self._any_accesses |= layout.has_weight or layout.has_data_source

    def add_ids(self, index: int, ids: Iterable[int]) -> None:
        self._by_id.update(dict.fromkeys(ids, self._layouts[index]))

    def open(self, data: Buffer, on_done: Callable[[], None]) -> Segment:
        segment: Segment = Segment()
        segment.data = segment._view = data
        segment._start = cython.address(segment._view[0])
        segment._size = len(data)
        segment._users = 1
        segment._on_done = on_done
        if not self._free_slots:
            self._free_slots.append(len(self._segments))
            self._segments.append(None)
        segment._slot = self._free_slots.pop()
        self._segments[segment._slot] = segment
        return segment

    @cython.ccall
    def let_go(self, segment: Segment) -> cython.void:
        segment._users -= 1
        if not segment._users:
            self._segments[segment._slot] = None
            self._free_slots.append(segment._slot)
            segment._on_done()

    def scan(self, segment: Segment, at: int64_t) -> tuple[int, bytearray]:
        """Makes tickets up to a record that is not whole, or is the tool's. Gives its offset."""
        tickets = bytearray()
        count: int64_t = 0
        while at + 8 <= segment._size:
            record = segment._start + at
            word = self._header(record)
            kind: uint64_t = word & _HALF
            size: int64_t = word >> 48
            if size < 8 or at + size > segment._size or kind >= _FIRST_TOOL_RECORD:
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
                words = cython.cast(cython.pointer[uint64_t], bytearray_start(tickets))
                layout = self._layout_of(record, kind, size // 8)
                words[2 * count] = self._time(layout, record, kind, size // 8)
                words[2 * count + 1] = segment._slot << 32 | at
                count += 1
            at += size
        segment._users += count
        del tickets[count * 16 :]
        return at, tickets

    def take(
        self, tickets: bytearray, leave_empty: cython.bint
    ) -> RunBatch | tuple[int, bytes] | None:
        """Uses up the first tickets: some samples, or one other record with its event's index.

        With `leave_empty`, samples are passed over, and their batch has no runs.
        """
        words = cython.cast(cython.pointer[uint64_t], bytearray_start(tickets))
        available: int64_t = len(tickets) // 16
        used: int64_t = 0
        result: RunBatch | tuple[int, bytes] | None = None
        self._runs = self._entries = self._links = 0
        if not available:
            return None
        segment = self._segment(words[1])
        while used < available:
            if segment._slot != words[2 * used + 1] >> 32:
                segment = self._segment(words[2 * used + 1])
            at: int64_t = words[2 * used + 1] & _HALF
            record = segment._start + at
            word = self._header(record)
            prefetch(record + 12 * (word >> 48))
            prefetch(record + 12 * (word >> 48) + 56)
            # A mapped file may have changed since it was scanned.
            size: int64_t = min(cython.cast(int64_t, word >> 48), segment._size - at)
            if word & _HALF != _SAMPLE:
                if not used:
                    layout = self._layout_of(record, word & _HALF, size // 8)
                    result = 0 if layout is None else layout.index, new_bytes(_chars(record), size)
                    used = 1
                break
            used += 1
            self.samples_skipped += not self._gather(record, size, word >> 32 & 7)
            if self._runs >= _BATCH_RUNS or self._entries + self._links >= _BATCH_ENTRIES:
                break
        if self._runs:
            result = RunBatch(b"", b"") if leave_empty else self._batch()
        for at in range(used):
            if segment._slot != words[2 * at + 1] >> 32:
                segment = self._segment(words[2 * at + 1])
            if segment._users > 1:
                segment._users -= 1
            else:
                self.let_go(segment)
        del tickets[: used * 16]
        return result

    @cython.cfunc
    def _segment(self, reference: uint64_t) -> Segment:
        return cython.cast(Segment, self._segments[reference >> 32])

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _word(self, record: cython.p_const_uchar, index: int64_t) -> uint64_t:
        word: uint64_t = 0
        memcpy(cython.address(word), record + 8 * index, 8)
        return swap_bytes(word) if self._swap else word

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _halves(self, record: cython.p_const_uchar, index: int64_t) -> uint64_t:
        """Two 32-bit fields, the first of them in the low half."""
        word = self._word(record, index)
        return word << 32 | word >> 32 if self._big_endian else word

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _header(self, record: cython.p_const_uchar) -> uint64_t:
        """A record's type, misc and size, in that order from the low end."""
        word = self._word(record, 0)
        return word >> 32 | (word >> 16 & 0xFFFF) << 32 | word << 48 if self._big_endian else word

    @cython.cfunc
    @cython.inline
    def _layout_of(
        self, record: cython.p_const_uchar, kind: uint64_t, words: int64_t
    ) -> _Layout | None:
        if self._event_count < 2:
            return self._recent_layout
        return self._layout_by_id(record, kind, words)

    @cython.cfunc
    def _layout_by_id(
        self, record: cython.p_const_uchar, kind: uint64_t, words: int64_t
    ) -> _Layout | None:
        at: int64_t = self._id_word if kind == _SAMPLE else words - self._trailing_id_word
        event_id: uint64_t = self._word(record, at) if 0 < at < words else 0
        if event_id != self._recent_id:
            layout = self._by_id.get(event_id) if event_id else self._layouts[0]
            if layout is None:
                return None if kind == _SAMPLE else self._layouts[0]
            self._recent_id, self._recent_layout = event_id, layout
        return self._recent_layout

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _time(
        self, layout: _Layout | None, record: cython.p_const_uchar, kind: uint64_t, words: int64_t
    ) -> uint64_t:
        if layout is None or not self._is_timed:
            return 0
        at: int64_t = layout.time if kind == _SAMPLE else words - layout.trailing_time
        time: uint64_t = self._word(record, at) if 0 < at < words else 0
        return 0 if time == _ABSENT else time

    @cython.cfunc
    @cython.inline
    def _gather(self, record: cython.p_const_uchar, size: int64_t, mode: uint64_t) -> cython.bint:
        """Fills in the next run, all but its arrays. False if the sample makes no sense."""
        layout = self._layout_of(record, _SAMPLE, size // 8)
        if layout is None or size < layout.variable * 8:
            return False
        run = self._run(self._runs)
        run[0].event = layout.index
        run[0].flags = mode | layout.run_flags
        run[0].ip = self._word(record, layout.ip) if layout.ip > 0 else 0
        run[0].time = self._word(record, layout.time) if layout.time > 0 else 0
        run[0].addr = self._word(record, layout.addr) if layout.addr > 0 else 0
        task: uint64_t = self._halves(record, layout.tid) if layout.tid > 0 else _ABSENT
        run[0].pid, run[0].tid = task & _HALF, task >> 32
        run[0].cpu = self._halves(record, layout.cpu) & _HALF if layout.cpu > 0 else _ABSENT
        run[0].period = layout.fixed_period
        if layout.period > 0:
            run[0].period = self._word(record, layout.period)
        at: int64_t = layout.variable
        members: uint64_t = 0
        if layout.has_counts:
            members = 1
            if layout.counts_are_grouped:
                members = self._word(record, at) if at < size // 8 else _ABSENT
            if members > 4096:
                return False
            at += layout.counts_are_grouped + layout.count_times + members * layout.count_size
        if not self._find_arrays(layout, record + 8 * at, size - 8 * at):
            return False
        if layout.has_counts and layout.count_has_id:
            self._keep_for_each_count(layout, record, members)
        else:
            self._keep()
        return True

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _find_arrays(self, layout: _Layout, at: cython.p_const_uchar, left: int64_t) -> cython.bint:
        run, notes = self._run(self._runs), self._notes_of(self._runs)
        memset(notes, 0, _NOTES * 8)
        run[0].count = run[0].chain_count = 0
        run[0].hw_index = _ABSENT
        step: int64_t
        if layout.has_chain:
            if left < 8 or self._word(at, 0) > cython.cast(uint64_t, left // 8 - 1):
                return False
            run[0].chain_count = self._word(at, 0)
            notes[1] = cython.cast(cython.size_t, at + 8)
            step = 8 + 8 * run[0].chain_count
            at, left = at + step, left - step
        if layout.has_raw:
            if left < 8:
                return False
            step = 4 + (self._halves(at, 0) & _HALF)
            at, left = at + step, left - step
        if layout.has_branches:
            step = 8 + 8 * layout.has_hw_index
            if left < step or self._word(at, 0) > cython.cast(uint64_t, (left - step) // 24):
                return False
            run[0].count = self._word(at, 0)
            if layout.has_hw_index:
                run[0].hw_index = self._word(at, 1)
            notes[0] = cython.cast(cython.size_t, at + step)
            step += 24 * run[0].count
            if layout.has_counters and step + 8 * cython.cast(int64_t, run[0].count) <= left:
                notes[2] = cython.cast(cython.size_t, at + step)
                step += 8 * run[0].count
            at, left = at + step, left - step
        if layout.has_weight or layout.has_data_source:
            self._find_access(layout, at, left // 8, notes + 3)
        return left >= 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def _find_access(
        self,
        layout: _Layout,
        rest: cython.p_const_uchar,
        words: int64_t,
        access: cython.pointer[uint64_t],
    ) -> cython.void:
        at: int64_t = 0
        if layout.user_registers >= 0 and at < words:
            at += 1 + (layout.user_registers if self._word(rest, at) else 0)
        if layout.has_user_stack and at < words:
            stack: int64_t = (self._word(rest, at) & _HALF) // 8
            at += 1 + (stack + 1 if stack else 0)
        if layout.has_weight and at < words:
            access[0] = self._word(rest, at)
            at += 1
        if layout.has_data_source and at < words:
            access[1] = self._word(rest, at)

    @cython.cfunc
    def _keep_for_each_count(
        self, layout: _Layout, record: cython.p_const_uchar, members: int64_t
    ) -> cython.void:
        """As in perf, each count that has grown is a sample, whose period is the growth."""
        model: int64_t = self._runs
        value_at: int64_t = layout.variable
        id_at: int64_t = value_at + 1 + layout.count_times
        if layout.counts_are_grouped:
            value_at, id_at = id_at, id_at + 1
        member: int64_t
        for member in range(members):
            value = self._word(record, value_at + member * layout.count_size)
            event_id = self._word(record, id_at + member * layout.count_size)
            owner = self._by_id.get(event_id, layout if not self._by_id else None)
            before: uint64_t = self._last_counts.get(event_id, 0)
            if owner is not None and value != before:
                self._last_counts[event_id] = value
                run = self._run(self._runs)
                if self._runs != model:
                    run[0] = self._run(model)[0]
                    memcpy(self._notes_of(self._runs), self._notes_of(model), _NOTES * 8)
                run[0].event, run[0].period = cython.cast(_Layout, owner).index, value - before
                self._keep()

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _keep(self) -> cython.void:
        run = self._run(self._runs)
        run[0].first, run[0].chain_first = self._entries, self._links
        self._entries += run[0].count
        self._links += run[0].chain_count
        self._runs += 1

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _run(self, index: int64_t) -> cython.pointer[Header]:
        return cython.cast(cython.pointer[Header], bytes_start(self._headers)) + index

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _notes_of(self, index: int64_t) -> cython.pointer[uint64_t]:
        return _words(self._notes) + index * _NOTES

    @cython.cfunc
    def _batch(self) -> RunBatch:
        entries = new_bytes(cython.NULL, self._entries * cython.sizeof(Entry))
        chains = new_bytes(cython.NULL, self._links * 8)
        counters = new_bytes(cython.NULL, self._entries * 8 * self._any_counters)
        accesses = new_bytes(cython.NULL, self._runs * 16 * self._any_accesses)
        index: int64_t
        at: int64_t
        for index in range(self._runs):
            run, notes = self._run(index), self._notes_of(index)
            count: int64_t = run[0].count
            later = _pointer(self._notes_of(min(index + 4, self._runs - 1))[0])
            self._copy_reversed(
                _words(entries) + 3 * run[0].first, _pointer(notes[0]), count, later
            )
            for at in range(cython.cast(int64_t, run[0].chain_count)):
                _words(chains)[run[0].chain_first + at] = self._word(_pointer(notes[1]), at)
            for at in range(count * self._any_counters):
                counter = self._word(_pointer(notes[2]), count - 1 - at) if notes[2] else 0
                _words(counters)[run[0].first + at] = counter
            if self._any_accesses:
                memcpy(_words(accesses) + 2 * index, notes + 3, 16)
        headers = self._headers[: self._runs * cython.sizeof(Header)]
        return RunBatch(headers, entries, chains, counters, accesses)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _copy_reversed(
        self,
        out: cython.pointer[uint64_t],
        stack: cython.p_const_uchar,
        count: int64_t,
        later: cython.p_const_uchar,
    ) -> cython.void:
        index: int64_t
        for index in range(count):
            prefetch(later + 24 * index)
            memcpy(out + 3 * (count - 1 - index), stack + 24 * index, 24)
        if self._swap:
            for index in range(3 * count):
                out[index] = swap_bytes(out[index])
        if self._big_endian:
            for index in range(count):
                out[3 * index + 2] = _from_big_endian_fields(out[3 * index + 2])


@cython.cfunc
@cython.exceptval(check=False)
def _from_big_endian_fields(word: uint64_t) -> uint64_t:
    """Big-endian compilers fill the flag word's bit-fields from its top."""
    flags: uint64_t = word >> 63 | word >> 61 & 2 | word >> 59 & 4 | word >> 57 & 8
    flags |= (word >> 44 & 0xFFFF) << 4 | (word >> 40 & 15) << 20 | (word >> 38 & 3) << 24
    return flags | (word >> 34 & 15) << 26 | (word >> 31 & 7) << 30 | (word >> 30 & 1) << 33


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _words(data: bytes) -> cython.pointer[uint64_t]:
    return cython.cast(cython.pointer[uint64_t], bytes_start(data))


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _pointer(address: cython.size_t) -> cython.p_const_uchar:
    return cython.cast(cython.p_const_uchar, address)


@cython.cfunc
@cython.exceptval(check=False)
def _chars(start: cython.p_const_uchar) -> cython.p_char:
    return cython.cast(cython.p_char, start)

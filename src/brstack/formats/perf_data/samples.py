# cython: boundscheck=False, infer_types=True
"""Decodes sample records into batches of runs."""

import cython
from cython.cimports.brstack.formats.perf_data.words import Located, word_at
from cython.cimports.brstack.model.layout import Entry, Header
from cython.cimports.brstack.util.bits import (
    HOST_IS_BIG_ENDIAN,
    bytearray_start,
    bytes_start,
    count_ones,
    new_bytes,
    prefetch,
    swap_bytes,
)
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcpy, memset

from brstack.formats.perf_data.abi import ReadFormat, Sample
from brstack.formats.perf_data.attr import Attr
from brstack.model.filters import BranchFilter, keeps_every_branch
from brstack.model.runs import ABSENT, CONTIGUOUS, RunBatch

_ABSENT = cython.declare(uint64_t, ABSENT)
_HALF = cython.declare(uint64_t, 0xFFFFFFFF)
_NOWHERE = cython.declare(int64_t, -1)

BATCH_RUNS = 1024
# One sample becomes a run for each event whose count it carries, each with its own arrays.
_MOST_COUNTS = cython.declare(uint64_t, 4096)
_ENOUGH_RUNS = cython.declare(int64_t, BATCH_RUNS)
_ENOUGH_ENTRIES = cython.declare(uint64_t, 1 << 16)
# While a batch is gathered, each run has words for: its entries' address, its call chain's
# address, its counters' address, its weight and its data source.
_NOTES = cython.declare(int64_t, 5)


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
class SampleDecoder:
    """Unpacks perf's sample records, whose layout depends on their event.

    `by_id` gives the index of each id's event, and may grow.
    """

    # How many samples made no sense.
    skipped = cython.declare(int64_t, visibility="readonly")
    _big_endian: cython.bint
    _any_counters: cython.bint
    _any_accesses: cython.bint
    _layouts: list[_Layout]
    _by_id: dict[int, int]
    _last_counts: dict[int, int]
    _headers: bytes
    _notes: bytes
    _runs: int64_t
    _entries: uint64_t
    _links: uint64_t

    def __init__(self, big_endian: bool, by_id: dict[int, int]) -> None:
        self._big_endian = big_endian
        self._layouts, self._by_id, self._last_counts = [], by_id, {}
        # Once a block this large has been freed, glibc reuses batches' memory instead of giving
        # it back to the kernel and faulting it in again.
        new_bytes(cython.NULL, 4 << 20)
        capacity: int64_t = _ENOUGH_RUNS + _MOST_COUNTS
        self._headers = new_bytes(cython.NULL, capacity * cython.sizeof(Header))
        self._notes = new_bytes(cython.NULL, capacity * _NOTES * 8)

    def add_event(self, attr: Attr) -> None:
        layout: _Layout = _Layout(len(self._layouts), attr)
        self._layouts.append(layout)
        self._any_counters |= layout.has_counters
        self._any_accesses |= layout.has_weight or layout.has_data_source

    def decode(
        self, located: bytearray, count: int64_t, leave_empty: bool
    ) -> tuple[int, RunBatch | None]:
        """Takes an array of Located. Gives how many of them it used, and their runs if any."""
        samples = cython.cast(cython.pointer[Located], bytearray_start(located))
        used: int64_t = 0
        self._runs = self._entries = self._links = 0
        while used < count:
            self.skipped += samples[used].event < 0 or not self._gather(samples[used])
            used += 1
            if self._runs >= _ENOUGH_RUNS or self._entries + self._links >= _ENOUGH_ENTRIES:
                break
        if not self._runs:
            return used, None
        return used, RunBatch(b"", b"") if leave_empty else self._batch()

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _word(self, record: cython.p_const_uchar, index: int64_t) -> uint64_t:
        return word_at(record, index, self._big_endian)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _halves(self, record: cython.p_const_uchar, index: int64_t) -> uint64_t:
        """Two 32-bit fields, the first of them in the low half."""
        word = self._word(record, index)
        return word << 32 | word >> 32 if self._big_endian else word

    @cython.cfunc
    @cython.inline
    @cython.exceptval(-1)
    def _gather(self, sample: Located) -> cython.bint:
        """Fills in the next run, all but its arrays. False if the sample makes no sense."""
        layout: _Layout = self._layouts[sample.event]
        record, size = sample.record, sample.size
        if size < layout.variable * 8:
            return False
        run = self._run(self._runs)
        run[0].event = layout.index
        run[0].flags = sample.mode | layout.run_flags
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
            if members > _MOST_COUNTS:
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
            owner = self._by_id.get(event_id, None if self._by_id else layout.index)
            before: uint64_t = self._last_counts.get(event_id, 0)
            if owner is not None and value != before:
                self._last_counts[event_id] = value
                run = self._run(self._runs)
                if self._runs != model:
                    run[0] = self._run(model)[0]
                    memcpy(self._notes_of(self._runs), self._notes_of(model), _NOTES * 8)
                run[0].event, run[0].period = owner, value - before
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
        if self._big_endian != HOST_IS_BIG_ENDIAN:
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

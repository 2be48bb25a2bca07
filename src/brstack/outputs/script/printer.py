# cython: boundscheck=False, infer_types=True
"""Lays out the samples of a batch. All that it does not copy from a table is a number."""

from collections.abc import Callable

import cython
from cython.cimports.brstack.model.bits import (
    bytearray_start,
    bytes_start,
    leading_zeros,
    prefetch,
)
from cython.cimports.brstack.model.layout import Bytes, Entry, Header
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcpy, memset

from brstack.model.runs import MODE_KERNEL, MODE_USER, RunBatch
from brstack.outputs.script import spelling
from brstack.outputs.script.options import ScriptOptions
from brstack.symbols.space import Space
from brstack.symbols.spaces import AddressSpaces

# Text that is made anew for each run, given its batch and index.
RunSpeller = Callable[[RunBatch, int], bytes]

# Copies move whole blocks of this size, so every buffer has as much to spare.
_BLOCK = cython.declare(int64_t, 64)
_LONGEST_BARE_ENTRY = cython.declare(int64_t, 96)
_FLUSH_SIZE = cython.declare(int64_t, 1 << 17)
_MOST_TEXT = cython.declare(int64_t, 64 << 20)
_MOST_ADDRESSES = cython.declare(int64_t, 1 << 20)
_TASK_SLOTS = cython.declare(uint64_t, 1024)
_HALF = cython.declare(uint64_t, 0xFFFFFFFF)
_GOLDEN = cython.declare(uint64_t, 0x9E3779B97F4A7C15)
# In a call chain, the numbers from the first of these up say whose addresses follow.
_FIRST_CONTEXT = cython.declare(uint64_t, 2**64 - 4095)
_USER_CONTEXT = cython.declare(uint64_t, 2**64 - 512)
_KERNEL_CONTEXT = cython.declare(uint64_t, 2**64 - 128)
_KERNEL = cython.declare(uint64_t, MODE_KERNEL)
_USER = cython.declare(uint64_t, MODE_USER)


@cython.final
@cython.cclass
class AddressTexts:
    """Remembers the text of addresses, each under a key for the mappings that gave it meaning.

    A slot is an address, then its key above its text's place. A text follows its 8-byte size.
    """

    _spell: spelling.Speller
    _table: bytearray
    _slots: cython.pointer[uint64_t]
    _shift: int64_t
    _count: int64_t
    _texts: bytearray
    _used: int64_t

    def __init__(self, spell: spelling.Speller) -> None:
        self._spell = spell
        self._clear()

    @cython.cfunc
    def _clear(self) -> cython.void:
        self._table, self._texts = bytearray(), bytearray(4096)
        self._count, self._used, self._shift = 0, 8, 64 - 10
        self._grow()

    @cython.cfunc
    @cython.inline
    def trim(self) -> cython.void:
        if self._used > _MOST_TEXT or self._count > _MOST_ADDRESSES - 8192:
            self._clear()

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def home(self, key: uint64_t, address: uint64_t) -> cython.pointer[uint64_t]:
        return self._slots + 2 * ((address ^ key << 40) * _GOLDEN >> self._shift)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def slot(self, key: uint64_t, address: uint64_t) -> cython.pointer[uint64_t]:
        """Where the address is, or would go. Its second word is 0 if it is not there."""
        slot = self.home(key, address)
        while (slot[0] != address or slot[1] >> 32 != key) and slot[1]:
            slot = slot + 2 if slot != self._slots + (len(self._table) // 8 - 2) else self._slots
        return slot

    @cython.cfunc
    def add(self, key: uint64_t, address: uint64_t, space: Space) -> uint64_t:
        text: bytes = self._spell(space, address)
        size: int64_t = len(text)
        place: uint64_t = self._used
        self._used += 8 + size
        if self._used + _BLOCK > len(self._texts):
            self._texts += bytes(size + _BLOCK + len(self._texts) // 4)
        memcpy(self.text(place), cython.address(size), 8)
        memcpy(self.text(place) + 8, bytes_start(text), size)
        self._count += 1
        if self._count * 32 > len(self._table):
            self._grow()
        slot = self.slot(key, address)
        slot[0], slot[1] = address, key << 32 | place
        return place

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def text(self, place: uint64_t) -> cython.p_char:
        return bytearray_start(self._texts) + place

    @cython.cfunc
    def _grow(self) -> cython.void:
        old_table, old = self._table, self._slots
        self._shift -= 1
        self._table = bytearray(16 << 64 - self._shift)
        self._slots = cython.cast(cython.pointer[uint64_t], bytearray_start(self._table))
        at: int64_t
        for at in range(0, len(old_table) // 8, 2):
            if old[at + 1]:
                memcpy(self.slot(old[at + 1] >> 32, old[at]), old + at, 16)


@cython.final
@cython.cclass
class Layout:
    """How one event's samples are printed. Parts that are None are left out.

    `task` spells a pid and a tid, or gives None for a thread whose samples are not wanted.
    """

    task: Callable[[int, int], bytes | None]
    has_cpu: cython.bint
    has_time: cython.bint
    has_period: cython.bint
    name: bytes
    access: RunSpeller | None
    ips: AddressTexts
    frames: AddressTexts
    stack_is_calls: cython.bint
    has_stack: cython.bint
    entry_lead: int64_t
    ends: AddressTexts
    instructions: RunSpeller | None

    def __init__(
        self,
        fields: frozenset[str],
        *,
        task: Callable[[int, int], bytes | None],
        name: bytes,
        access: RunSpeller | None,
        ips: AddressTexts | None,
        frames: AddressTexts | None,
        stack_is_calls: bool,
        ends: AddressTexts | None,
        instructions: RunSpeller | None,
    ) -> None:
        self.task = task
        self.has_cpu = "cpu" in fields
        self.has_time = "time" in fields
        self.has_period = "period" in fields
        self.name = name
        self.access = access
        self.ips = cython.cast(AddressTexts, ips)
        self.frames = cython.cast(AddressTexts, frames)
        self.stack_is_calls = stack_is_calls
        self.has_stack = not fields.isdisjoint(("brstack", "brstacksym", "brstackoff"))
        self.entry_lead = "brstack" in fields or "brstacksym" not in fields
        self.ends = cython.cast(AddressTexts, ends)
        self.instructions = instructions


@cython.final
@cython.cclass
class _Task:
    """What holds for one thread's samples of one event, until the next mapping or name."""

    era: uint64_t
    pid: uint64_t
    tid: uint64_t
    event: uint64_t
    layout: Layout
    is_wanted: cython.bint
    text: bytes
    space: Space
    key: uint64_t


@cython.final
@cython.cclass
class Printer:
    _write: Callable[[memoryview], object]
    _layout_of: Callable[[int], Layout]
    _spaces: AddressSpaces
    _cpus: frozenset[int]
    _times: tuple[tuple[int, int], ...]
    _nanoseconds: cython.bint
    _max_stack: int64_t
    _tasks: list[_Task]
    _era: uint64_t
    _buffer: bytearray
    _used: int64_t
    _places: bytearray
    # The text of each 16 bits in hex, each outcome, each count of cycles, and each kind. The
    # last two are filled in as they are met, and end with their size.
    _hex: bytearray
    _outcomes: bytes
    _cycles: bytearray
    _kinds: bytearray

    def __init__(
        self,
        write: Callable[[memoryview], object],
        layout_of: Callable[[int], Layout],
        spaces: AddressSpaces,
        options: ScriptOptions,
    ) -> None:
        self._write = write
        self._layout_of = layout_of
        self._spaces = spaces
        self._cpus, self._times = options.cpus, options.times
        self._nanoseconds, self._max_stack = options.nanoseconds, options.max_stack
        self._tasks = [_Task() for _ in range(_TASK_SLOTS)]
        self._era = 1
        self._buffer, self._places = bytearray(2 * _FLUSH_SIZE), bytearray()
        self._hex = bytearray(4 << 16)
        digits = bytes_start(b"0123456789abcdef")
        at: uint64_t
        for at in range(4 << 16):
            bytearray_start(self._hex)[at] = digits[at >> 2 >> 4 * (3 - (at & 3)) & 15]
        outcomes = [spelling.outcome(bits & 15 | bits >> 4 << 33) for bits in range(32)]
        self._outcomes = b"".join([text.ljust(8) for text in outcomes])
        self._cycles, self._kinds = bytearray(8 << 16), bytearray(64 << 10)

    def forget_tasks(self) -> None:
        self._era += 1

    def print_batch(self, batch: RunBatch) -> None:
        header_bytes: Bytes = batch.headers
        entry_bytes: Bytes = batch.entries
        chain_bytes: Bytes = batch.chains
        headers = cython.cast(cython.pointer[Header], cython.address(header_bytes[0]))
        entries = cython.cast(cython.pointer[Entry], cython.address(entry_bytes[0]))
        chains = cython.cast(cython.pointer[uint64_t], cython.address(chain_bytes[0]))
        selects: cython.bint = bool(self._cpus or self._times)
        index: int64_t
        for index in range(len(batch)):
            run: Header = headers[index]
            task = self._task(run)
            if not task.is_wanted or (selects and not self._is_selected(run)):
                continue
            layout = task.layout
            self._put(task.text)
            self._put_moment(layout, run.cpu, run.time)
            if layout.has_period:
                self._put_number(run.period, 10, ord(" "), b" ")
            self._put(layout.name)
            if layout.access is not None:
                self._put(layout.access(batch, index))
            if layout.frames is not None:
                self._put_chain(task, run, chains + run.chain_first, entries + run.first)
            elif layout.ips is not None:
                self._put_place(layout.ips, task, run.flags & 7, run.ip)
            if layout.ends is not None:
                self._put_spelt_stack(task, entries + run.first, run.count)
            elif layout.has_stack:
                self._put_bare_stack(entries + run.first, run.count)
            if layout.instructions is not None:
                self._put(layout.instructions(batch, index))
            self._put(b"\n")
            if self._used >= _FLUSH_SIZE:
                self.flush()

    def print_line(self, event: int, task: bytes, cpu: int, time: int, rest: bytes) -> None:
        self._put(task)
        self._put_moment(self._layout_of(event), cpu & _HALF, time)
        self._put(rest)
        if self._used >= _FLUSH_SIZE:
            self.flush()

    def flush(self) -> None:
        used, self._used = self._used, 0
        self._write(memoryview(self._buffer)[:used])

    @cython.cfunc
    def _task(self, run: Header) -> _Task:
        task: _Task = self._tasks[(run.tid + 61 * run.event) % _TASK_SLOTS]
        if (task.era, task.pid, task.tid, task.event) != (self._era, run.pid, run.tid, run.event):
            task.layout = self._layout_of(run.event)
            text = task.layout.task(run.pid, run.tid)
            task.is_wanted, task.text = text is not None, text or b""
            task.space = self._spaces.of(run.pid)
            task.key = task.space.key * 8 & _HALF
            task.era, task.pid, task.tid, task.event = self._era, run.pid, run.tid, run.event
        return task

    @cython.cfunc
    def _is_selected(self, run: Header) -> cython.bint:
        if self._cpus and run.cpu not in self._cpus:
            return False
        for first, last in self._times:
            if cython.cast(uint64_t, first) <= run.time <= cython.cast(uint64_t, last):
                return True
        return not self._times or not run.time

    @cython.cfunc
    @cython.inline
    def _room(self, size: int64_t) -> cython.p_char:
        """The end of the text, with space for this much more."""
        if self._used + size + _BLOCK > len(self._buffer):
            self.flush()
            if size + _BLOCK > len(self._buffer):
                self._buffer = bytearray(2 * size)
        return bytearray_start(self._buffer) + self._used

    @cython.cfunc
    @cython.inline
    def _put(self, text: bytes) -> cython.void:
        if len(text):
            memcpy(self._room(len(text)), bytes_start(text), len(text))
            self._used += len(text)

    @cython.cfunc
    def _put_number(
        self, number: uint64_t, width: int64_t, pad: int64_t, then: bytes
    ) -> cython.void:
        out = self._room(32)
        size: int64_t = 1
        rest: uint64_t = number // 10
        while rest:
            size, rest = size + 1, rest // 10
        memset(out, pad, 16)
        width = max(width, size)
        at: int64_t
        for at in range(size):
            out[width - 1 - at] = ord("0") + number % 10
            number //= 10
        self._used += width
        self._put(then)

    @cython.cfunc
    def _put_moment(self, layout: Layout, cpu: uint64_t, time: uint64_t) -> cython.void:
        if layout.has_cpu and cpu & _HALF == _HALF:
            self._put(b"[-01] ")
        elif layout.has_cpu:
            self._put(b"[")
            self._put_number(cpu, 3, ord("0"), b"] ")
        if layout.has_time:
            self._put_number(time // 1_000_000_000, 5, ord(" "), b".")
            if self._nanoseconds:
                self._put_number(time % 1_000_000_000, 9, ord("0"), b": ")
            else:
                self._put_number(time % 1_000_000_000 // 1000, 6, ord("0"), b": ")

    @cython.cfunc
    def _put_chain(
        self,
        task: _Task,
        run: Header,
        chain: cython.pointer[uint64_t],
        stack: cython.pointer[Entry],
    ) -> cython.void:
        self._put(b"\n")
        frames = task.layout.frames
        mode: uint64_t = _USER
        room: int64_t = self._max_stack
        at: int64_t
        for at in range(cython.cast(int64_t, run.chain_count)):
            if chain[at] == _USER_CONTEXT and task.layout.stack_is_calls and run.count:
                # The hardware's call stack stands for the user's part of the chain.
                self._put_place(frames, task, _USER, stack[run.count - 1].target)
                for at in range(cython.cast(int64_t, run.count)):
                    self._put_place(frames, task, _USER, stack[run.count - 1 - at].source)
                return
            if chain[at] >= _FIRST_CONTEXT:
                mode = _USER * (chain[at] == _USER_CONTEXT) + _KERNEL * (
                    chain[at] == _KERNEL_CONTEXT
                )
            elif room > 0:
                self._put_place(frames, task, mode, chain[at])
                room -= 1

    @cython.cfunc
    def _put_place(
        self, texts: AddressTexts, task: _Task, mode: uint64_t, address: uint64_t
    ) -> cython.void:
        place: uint64_t = texts.slot(task.key | mode, address)[1] & _HALF
        if not place:
            texts.trim()
            # Only a space that has been asked changes its key when the address gets mapped.
            task.space.find(address)
            space = self._spaces.of_ip(task.pid, mode, address)
            place = texts.add(task.key | mode, address, space)
        size = _size_of(texts.text(place))
        _copy(self._room(size), texts.text(place))
        self._used += size

    @cython.cfunc
    def _put_bare_stack(self, stack: cython.pointer[Entry], count: int64_t) -> cython.void:
        out = self._room(count * _LONGEST_BARE_ENTRY)
        digits = bytearray_start(self._hex)
        outcomes = bytes_start(self._outcomes)
        cycles, kinds = bytearray_start(self._cycles), bytearray_start(self._kinds)
        at: int64_t
        for at in range(count - 1, -1, -1):
            entry: Entry = stack[at]
            memcpy(out, bytes_start(b" 0x"), 4)
            out = _put_hex(out + 3, entry.source, digits)
            memcpy(out, bytes_start(b"/0x"), 4)
            out = _put_hex(out + 3, entry.target, digits)
            out = _put_flags(out, entry.flags, outcomes, cycles, kinds)
        self._used = out - bytearray_start(self._buffer)

    @cython.cfunc
    def _put_spelt_stack(
        self, task: _Task, stack: cython.pointer[Entry], count: int64_t
    ) -> cython.void:
        texts = task.layout.ends
        texts.trim()
        if len(self._places) < 16 * count:
            self._places = bytearray(16 * count)
        places = cython.cast(cython.pointer[uint64_t], bytearray_start(self._places))
        key: uint64_t = task.key
        at: int64_t
        # Three passes let the cache misses of a large program's many addresses overlap.
        for at in range(count):
            places[2 * at], places[2 * at + 1] = stack[at].source, stack[at].target
            prefetch(texts.home(key, stack[at].source))
            prefetch(texts.home(key, stack[at].target))
        for at in range(2 * count):
            place: uint64_t = texts.slot(key, places[at])[1] & _HALF
            places[at] = place or texts.add(key, places[at], task.space)
            prefetch(texts.text(place))
            prefetch(texts.text(place) + 64)
        lead: int64_t = task.layout.entry_lead
        start, outcomes = texts.text(0), bytes_start(self._outcomes)
        cycles, kinds = bytearray_start(self._cycles), bytearray_start(self._kinds)
        for at in range(count - 1, -1, -1):
            source, target = start + places[2 * at], start + places[2 * at + 1]
            first = self._room(_size_of(source) + _size_of(target) + _LONGEST_BARE_ENTRY)
            first[0] = ord(" ")
            out = _copy(first + lead, source)
            out[0] = ord("/")
            out = _put_flags(_copy(out + 1, target), stack[at].flags, outcomes, cycles, kinds)
            self._used += out - first


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _size_of(text: cython.p_char) -> int64_t:
    size: int64_t = 0
    memcpy(cython.address(size), text, 8)
    return size


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _copy(out: cython.p_char, text: cython.p_char) -> cython.p_char:
    size = _size_of(text)
    if size <= 64:
        memcpy(out, text + 8, 64)
    else:
        memcpy(out, text + 8, size)
    return out + size


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _put_hex(out: cython.p_char, number: uint64_t, digits: cython.p_char) -> cython.p_char:
    zeros: uint64_t = leading_zeros(number | 1) & 60
    number <<= zeros
    memcpy(out, digits + 4 * (number >> 48), 4)
    memcpy(out + 4, digits + 4 * (number >> 32 & 0xFFFF), 4)
    memcpy(out + 8, digits + 4 * (number >> 16 & 0xFFFF), 4)
    memcpy(out + 12, digits + 4 * (number & 0xFFFF), 4)
    return out + (16 - (zeros >> 2))


@cython.cfunc
@cython.inline
def _put_flags(
    out: cython.p_char,
    flags: uint64_t,
    outcomes: cython.p_char,
    cycles: cython.p_char,
    kinds: cython.p_char,
) -> cython.p_char:
    not_taken: uint64_t = flags >> 33 & 1
    memcpy(out, outcomes + 8 * (flags & 15 | not_taken << 4), 8)
    out += 7 + not_taken
    cycles += 8 * (flags >> 4 & 0xFFFF)
    kinds += 64 * (flags >> 20 & 0x3FF)
    if not cycles[7] or not kinds[63]:
        _learn_flags(flags, cycles, kinds)
    memcpy(out, cycles, 8)
    out += cycles[7]
    memcpy(out, kinds, 48)
    return out + kinds[63]


@cython.cfunc
def _learn_flags(flags: uint64_t, cycles: cython.p_char, kinds: cython.p_char) -> cython.void:
    text: bytes = b"%d" % (flags >> 4 & 0xFFFF)
    memcpy(cycles, bytes_start(text), len(text))
    cycles[7] = len(text)
    if not kinds[63]:
        text = spelling.kind(flags >> 20 & 0x3FF)
        memcpy(kinds, bytes_start(text), len(text))
        kinds[63] = len(text)

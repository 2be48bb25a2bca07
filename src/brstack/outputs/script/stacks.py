# cython: boundscheck=False, infer_types=True
"""Formats branch stacks: the hot loop of `script`. Each entry is a few copies of a fixed size.

A copy may run past the text's end, since that costs less than a mispredicted branch.
"""

from collections.abc import Callable

import cython
from cython.cimports.brstack.model.layout import Bytes, Entry
from cython.cimports.brstack.outputs.script.address_range import (
    AddressRange,
    covers,
    hint,
    hinted,
    texts,
)
from cython.cimports.brstack.outputs.script.hex_digits import put_four, put_hex, put_short
from cython.cimports.brstack.outputs.script.memory import Memory
from cython.cimports.brstack.outputs.script.plan import PlannedStack
from cython.cimports.brstack.outputs.script.ranges import Ranges
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start, prefetch
from cython.cimports.brstack.util.hashing import scrambled
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcpy

from brstack.model.runs import Buffer
from brstack.outputs.script import addresses

_CYCLES = cython.declare(uint64_t, addresses.CYCLES)
_PRINTED_BITS = cython.declare(uint64_t, addresses.PRINTED_BITS)
# The privilege is not printed, so its bits can mark a tag as filled, and a text as tailless.
_FILLED = cython.declare(uint64_t, 1 << 30)
_TAILLESS = cython.declare(uint64_t, 1 << 31)

# The output holds a whole batch, which may have to wait for its turn (see ordered_workers.py).
_OUTPUT_SIZE = cython.declare(int64_t, 4 << 20)
# This many entries with short texts fit in what is spare after the output.
_STRIDE = cython.declare(int64_t, 32)
_SPARE = 32 << 10
# Entries are looked up among the known ones while that pays: each earns 1, and a miss costs more.
_COST_OF_A_MISS = cython.declare(int64_t, 16)
_CREDIT_A_WRITE = cython.declare(int64_t, 200)
_MOST_CREDIT = cython.declare(int64_t, 20_000)
_DIGITS = cython.declare(bytes, bytes(range(256)).hex().encode())


@cython.final
@cython.cclass
class StackWriter:
    """Formats branch stacks into the lines that the printer has made, and writes those out.

    Without `ranges`, addresses are bare. With it, they are spelled as their range says.
    """

    _write: Callable[[memoryview], object]
    _ranges: Ranges
    _lead: cython.bint
    _output: Memory
    _used: int64_t
    _flushes: int64_t
    # Lossy caches, whose slots start with what they are for and end with their text's size: the
    # digits of an address above its low 16 bits, and what follows an entry's target.
    _highs: Memory
    _tails: Memory
    # Another, whose slots hold a source, a target, a tag, a size, and then the entry's text.
    _known: Memory
    _credit: int64_t

    def __init__(
        self,
        write: Callable[[memoryview], object],
        ranges: Ranges | None,
        leading_space: bool,
    ) -> None:
        self._write, self._lead = write, leading_space
        self._ranges = cython.cast(Ranges, ranges)
        self._output = Memory(_OUTPUT_SIZE + _SPARE)
        self._highs, self._tails = Memory(32 << 12), Memory(64 << 12)
        self._known, self._credit = Memory(128 << 12), _MOST_CREDIT

    def write(
        self, text: bytearray, used: int64_t, plan: bytearray, runs: int64_t, entries: Buffer
    ) -> None:
        """Writes the `used` bytes of `text`, with that many of the planned stacks set into it."""
        entry_bytes: Bytes = entries
        first_entry = cython.cast(cython.pointer[Entry], cython.address(entry_bytes[0]))
        total: int64_t = len(entry_bytes) // cython.sizeof(Entry)
        step = cython.cast(cython.pointer[PlannedStack], bytearray_start(plan))
        done: int64_t = 0
        self._credit += _CREDIT_A_WRITE
        for _ in range(runs):
            self._put(bytearray_start(text) + done, step[0].text_at - done)
            done, first, count = step[0].text_at, step[0].first, step[0].count
            while count:
                size: int64_t = min(count, _STRIDE)
                count -= size
                stack = first_entry + (first + count)
                if self._credit > 0:
                    self._put_known(stack, size, step[0].pid, step[0].key)
                    self._credit = min(self._credit + size, _MOST_CREDIT)
                elif self._ranges is None:
                    self._put_bare(stack, size)
                else:
                    ahead: int64_t = min(size, (total - first - count - size) // 2)
                    self._put_named(stack, size, step[0].pid, step[0].key, ahead)
                if self._used > _OUTPUT_SIZE:
                    self._flush()
            step += 1
        self._put(bytearray_start(text) + done, used - done)
        self._flush()

    @cython.cfunc
    @cython.exceptval(-1)
    def _flush(self) -> cython.int:
        used, self._used = self._used, 0
        self._flushes += 1
        self._write(memoryview(self._output.view)[:used])
        return 0

    @cython.cfunc
    @cython.inline
    @cython.exceptval(-1)
    def _put(self, text: cython.p_char, size: int64_t) -> cython.int:
        while self._used + size > _OUTPUT_SIZE:
            part: int64_t = max(0, _OUTPUT_SIZE - self._used)
            memcpy(self._output.start + self._used, text, part)
            self._used, text, size = self._used + part, text + part, size - part
            self._flush()
        if size == 1:
            self._output.start[self._used] = text[0]
        else:
            memcpy(self._output.start + self._used, text, size)
        self._used += size
        return 0

    @cython.cfunc
    @cython.inline
    @cython.exceptval(-1)
    def _put_bare(self, stack: cython.pointer[Entry], count: int64_t) -> cython.int:
        digits, highs, tails = bytes_start(_DIGITS), self._highs.start, self._tails.start
        out, entry = self._output.start + self._used, stack + count
        while entry != stack:
            entry += -1
            out = _put_address(out, ord(" "), entry[0].source, highs, digits)
            out = _put_address(out, ord("/"), entry[0].target, highs, digits)
            out = _put_tail(out, entry[0].flags, tails)
        self._used = out - self._output.start
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def _put_named(
        self,
        stack: cython.pointer[Entry],
        count: int64_t,
        pid: uint64_t,
        key: uint64_t,
        ahead: int64_t,
    ) -> cython.int:
        """Prefetches the ranges of the entries `ahead` further on, and the hints beyond those."""
        ranges, lead = self._ranges, self._lead
        digits, tails = bytes_start(_DIGITS), self._tails.start
        out, entry = self._output.start + self._used, stack + count
        if len(ranges.retired):
            ranges.retired.clear()
        later = hinted(ranges.store, ranges.hints, key, stack[count - 1].target)
        while entry != stack:
            entry += -1
            prefetch(hint(ranges.hints, key, entry[2 * ahead].source))
            range_ = hinted(ranges.store, ranges.hints, key, entry[ahead].source)
            prefetch(range_)
            prefetch(texts(range_) + 32)
            source, target = entry[0].source, entry[0].target
            range_ = _find(ranges, pid, key, source)
            out[0] = ord(" ")
            out = _put_name(self, out + lead, range_, source, digits)
            out[0] = ord("/")
            # The code fell through from the target to the later branch.
            if not covers(later, key, target):
                later = _find(ranges, pid, key, target)
            out = _put_name(self, out + 1, later, target, digits)
            out, later = _put_tail(out, entry[0].flags, tails), range_
        self._used = out - self._output.start
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def _put_known(
        self, stack: cython.pointer[Entry], count: int64_t, pid: uint64_t, key: uint64_t
    ) -> cython.int:
        """A small program has so few entries that each can be kept whole."""
        known, tails = self._known.start, self._tails.start
        out, entry = self._output.start + self._used, stack + count
        printed_bits, cycles, tailless = _PRINTED_BITS, _CYCLES, _TAILLESS
        owner: uint64_t = key << 34 | _FILLED
        while entry != stack:
            entry += -1
            source, target, flags = entry[0].source, entry[0].target, entry[0].flags
            # Cycle counts would make too many different entries, so their tail comes separately.
            tag: uint64_t = owner | (tailless if flags & cycles else flags & printed_bits)
            slot = _words(known + 128 * _slot_of(source ^ target << 23))
            if slot[0] ^ source | slot[1] ^ target | slot[2] ^ tag:
                self._used = out - self._output.start
                self._learn(entry, pid, key, tag, slot)
                out = self._output.start + self._used
                continue
            size: int64_t = slot[3]
            memcpy(out, slot + 4, 48)
            if size > 48:
                memcpy(out + 48, slot + 10, 48)
            out += size
            if flags & cycles:
                out = _put_tail(out, flags, tails)
        self._used = out - self._output.start
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def _learn(
        self,
        entry: cython.pointer[Entry],
        pid: uint64_t,
        key: uint64_t,
        tag: uint64_t,
        slot: cython.pointer[uint64_t],
    ) -> cython.int:
        start, flushes = self._used, self._flushes
        if self._ranges is None:
            self._put_bare(entry, 1)
        else:
            self._put_named(entry, 1, pid, key, 0)
        size: int64_t = self._used - start
        if tag & _TAILLESS:
            size -= _tail_of(entry[0].flags, self._tails.start)[63]
        if size <= 96 and flushes == self._flushes:
            slot[0], slot[1], slot[2], slot[3] = entry[0].source, entry[0].target, tag, size
            memcpy(slot + 4, self._output.start + start, size)
        self._credit -= _COST_OF_A_MISS
        return 0

    @cython.cfunc
    def put_long_name(
        self, out: cython.p_char, range_: cython.pointer[AddressRange], address: uint64_t
    ) -> cython.p_char:
        self._used = out - self._output.start
        self._put(texts(range_), range_[0].before)
        if range_[0].shown:
            out = self._output.start + self._used
            self._used += put_hex(out, address - range_[0].base, bytes_start(_DIGITS)) - out
        if range_[0].after:
            self._put(texts(range_) + range_[0].before, range_[0].after)
        return self._output.start + self._used


# These two are not methods, since Cython asks Python for an error after each method's pointer.
@cython.cfunc
@cython.inline
def _find(
    ranges: Ranges, pid: uint64_t, key: uint64_t, address: uint64_t
) -> cython.pointer[AddressRange]:
    range_ = hinted(ranges.store, ranges.hints, key, address)
    return range_ if covers(range_, key, address) else ranges.search(pid, key, address)


@cython.cfunc
@cython.inline
def _put_name(
    writer: StackWriter,
    out: cython.p_char,
    range_: cython.pointer[AddressRange],
    address: uint64_t,
    digits: cython.p_char,
) -> cython.p_char:
    before, after, shown = range_[0].before, range_[0].after, range_[0].shown
    number: uint64_t = address - range_[0].base & shown
    if before >> 6 | after | number >> 16:
        return _put_unusual_name(writer, out, range_, address, digits)
    memcpy(out, texts(range_), 64)
    return out + before + (put_short(out + before, number, digits) & shown)


@cython.cfunc
def _put_unusual_name(
    writer: StackWriter,
    out: cython.p_char,
    range_: cython.pointer[AddressRange],
    address: uint64_t,
    digits: cython.p_char,
) -> cython.p_char:
    before, after = range_[0].before, range_[0].after
    if before > 256 or after > 63:
        return writer.put_long_name(out, range_, address)
    memcpy(out, texts(range_), 128)
    if before > 128:
        memcpy(out + 128, texts(range_) + 128, 128)
    out += before
    number: uint64_t = address - range_[0].base
    if range_[0].shown and number >> 16:
        out = put_hex(out, number, digits)
    elif range_[0].shown:
        out += put_short(out, number, digits)
    if after:
        memcpy(out, texts(range_) + before, 64)
    return out + after


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _words(start: cython.p_char) -> cython.pointer[uint64_t]:
    return cython.cast(cython.pointer[uint64_t], start)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _slot_of(word: uint64_t) -> uint64_t:
    return scrambled(word) >> 52


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _put_address(
    out: cython.p_char,
    lead: cython.char,
    address: uint64_t,
    highs: cython.p_char,
    digits: cython.p_char,
) -> cython.p_char:
    out[0] = lead
    slot = highs + 32 * _slot_of(address | 0xFFFF)
    if _words(slot)[0] != address | 0xFFFF:
        return _put_new_address(out + 1, address, slot, digits)
    size: int64_t = _words(slot)[3]
    memcpy(out + 1, slot + 8, 16)
    put_four(out + 1 + size, address, digits)
    return out + size + 5


@cython.cfunc
@cython.exceptval(check=False)
def _put_new_address(
    out: cython.p_char, address: uint64_t, slot: cython.p_char, digits: cython.p_char
) -> cython.p_char:
    memcpy(out, bytes_start(b"0x"), 2)
    end = put_hex(out + 2, address, digits)
    if address >> 16:
        _words(slot)[0], _words(slot)[3] = address | 0xFFFF, end - out - 4
        memcpy(slot + 8, out, 16)
    return end


@cython.cfunc
@cython.inline
def _tail_of(flags: uint64_t, tails: cython.p_char) -> cython.p_char:
    flags |= _FILLED
    slot = tails + 64 * _slot_of(flags)
    if _words(slot)[0] != flags:
        _learn_tail(slot, flags)
    return slot


@cython.cfunc
@cython.inline
def _put_tail(out: cython.p_char, flags: uint64_t, tails: cython.p_char) -> cython.p_char:
    slot = _tail_of(flags, tails)
    size: int64_t = slot[63]
    memcpy(out, slot + 8, 32)
    if size > 32:
        memcpy(out + 32, slot + 40, 24)
    return out + size


@cython.cfunc
@cython.exceptval(-1)
def _learn_tail(slot: cython.p_char, flags: uint64_t) -> cython.int:
    text: bytes = addresses.tail(flags)
    memcpy(slot + 8, bytes_start(text), len(text))
    _words(slot)[0], slot[63] = flags, len(text)
    return 0

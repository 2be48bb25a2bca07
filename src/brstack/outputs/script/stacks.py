# cython: boundscheck=False, infer_types=True
"""Formats branch stacks: the hot loop of `script`. Each entry is a few copies of a fixed size.

A copy may run past the text's end, since that costs less than a mispredicted branch.
"""

import mmap
from collections.abc import Callable
from contextlib import suppress

import cython
from cython.cimports.brstack.model.layout import Bytes, Entry, WritableBytes
from cython.cimports.brstack.outputs.script.address_range import AddressRange
from cython.cimports.brstack.outputs.script.plan import PlannedStack
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start, leading_zeros, prefetch
from cython.cimports.brstack.util.memo import Memo, claim, clear, release
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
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
_HUGE_PAGE = 2 << 20
_MOST_RANGE_BYTES = cython.declare(int64_t, 32 << 20)
_MOST_PAGES = cython.declare(uint64_t, 100_000)
# Entries are looked up among the known ones while that pays: each earns 1, and a miss costs more.
_COST_OF_A_MISS = cython.declare(int64_t, 16)
_CREDIT_A_WRITE = cython.declare(int64_t, 200)
_MOST_CREDIT = cython.declare(int64_t, 20_000)
_HINTS = 1 << 19


@cython.final
@cython.cclass
class _Memory:
    """Zeros that take no room until they are used."""

    view: Buffer
    start: cython.p_char
    _view: WritableBytes

    def __init__(self, size: int) -> None:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
        self._view = memoryview(mapping)
        skip: int64_t = -cython.cast(uint64_t, cython.address(self._view[0])) % _HUGE_PAGE
        self.view = memoryview(mapping)[skip:]
        self.start = cython.cast(cython.p_char, cython.address(self._view[skip]))
        # Small pages would cost a TLB miss for most entries of a large program.
        if size >= _HUGE_PAGE:
            with suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE, skip, size)


@cython.final
@cython.cclass
class _Ranges:
    """The ranges that have been found, cut at page boundaries and listed by page.

    Each is stored with its two texts after it. Place 0 holds one that covers nothing, since no key
    is 0. A hint is the place of the range that was last found for some 16 addresses.
    """

    store: cython.p_char
    hints: cython.pointer[uint32_t]
    # Earlier stores, until the caller clears this: it may still hold a range of theirs.
    retired: list[_Memory]
    _used: int64_t
    _text_of: Callable[[int, int], addresses.RangeText]
    _storage: _Memory
    _hint_storage: _Memory
    _pages: Memo

    def __init__(self, text_of: Callable[[int, int], addresses.RangeText]) -> None:
        self._text_of, self.retired = text_of, []
        self._forget(0)

    def __dealloc__(self) -> None:
        release(cython.address(self._pages))

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def hint(self, key: uint64_t, address: uint64_t) -> cython.pointer[uint32_t]:
        """Neighbours in the code have neighbouring hints."""
        return self.hints + ((address >> 4) + (address >> 23) + key * 4099 & (1 << 19) - 1)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def hinted(self, key: uint64_t, address: uint64_t) -> cython.pointer[AddressRange]:
        return self._at(self.hint(key, address)[0])

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _at(self, place: uint64_t) -> cython.pointer[AddressRange]:
        return cython.cast(cython.pointer[AddressRange], self.store + place)

    @cython.cfunc
    def _forget(self, extra: int64_t) -> cython.void:
        self.retired.append(self._storage)
        self._storage = _Memory(_MOST_RANGE_BYTES + extra + _SPARE)
        self._hint_storage = _Memory(4 * _HINTS)
        self.store, self._used = self._storage.start, cython.sizeof(AddressRange)
        self.hints = cython.cast(cython.pointer[uint32_t], self._hint_storage.start)
        clear(cython.address(self._pages))

    @cython.cfunc
    def search(
        self, pid: uint64_t, key: uint64_t, address: uint64_t
    ) -> cython.pointer[AddressRange]:
        place: uint64_t = self._list(key, address)[0]
        while place and not _covers(self._at(place), key, address):
            place = self._at(place)[0].next
        if not place:
            place = self._add(pid, key, address)
        self.hint(key, address)[0] = place
        return self._at(place)

    @cython.cfunc
    @cython.inline
    def _list(self, key: uint64_t, address: uint64_t) -> cython.pointer[uint64_t]:
        return claim(cython.address(self._pages), address >> 12, 0, 0, key)[0].values

    @cython.cfunc
    def _add(self, pid: uint64_t, key: uint64_t, address: uint64_t) -> int64_t:
        before: bytes
        after: bytes
        first: uint64_t
        last: uint64_t
        first, last, before, base, after = self._text_of(pid, address)
        first, last = max(first, address >> 12 << 12), min(last, address | 0xFFF)
        size: int64_t = cython.sizeof(AddressRange) + (len(before) + len(after) + 7 & -8)
        if self._used + size > _MOST_RANGE_BYTES or self._pages.used > _MOST_PAGES:
            self._forget(size)
        place, self._used = self._used, self._used + size
        range_, newest = self._at(place), self._list(key, address)
        range_[0].first, range_[0].extent, range_[0].key = first, last - first, key
        range_[0].base, range_[0].shown = base or 0, 0 if base is None else -1
        range_[0].before, range_[0].after = len(before), len(after)
        range_[0].next, newest[0] = newest[0], place
        memcpy(_texts(range_), bytes_start(before), len(before))
        memcpy(_texts(range_) + len(before), bytes_start(after), len(after))
        at: uint64_t
        for at in range(first >> 4, (last >> 4) + 1):
            self.hint(key, at << 4)[0] = place
        return place


@cython.final
@cython.cclass
class StackWriter:
    """Formats branch stacks into the lines that the printer has made, and writes those out.

    Without `text_of`, addresses are bare. With it, they are spelled as their range says.
    """

    _write: Callable[[memoryview], object]
    _ranges: _Ranges
    _lead: cython.bint
    _output: _Memory
    _used: int64_t
    _flushes: int64_t
    # The four hex digits of each 16 bits.
    _digits: _Memory
    # Lossy caches, whose slots start with what they are for and end with their text's size: the
    # digits of an address above its low 16 bits, and what follows an entry's target.
    _highs: _Memory
    _tails: _Memory
    # Another, whose slots hold a source, a target, a tag, a size, and then the entry's text.
    _known: _Memory
    _credit: int64_t

    def __init__(
        self,
        write: Callable[[memoryview], object],
        text_of: Callable[[int, int], addresses.RangeText] | None,
        leading_space: bool,
    ) -> None:
        self._write, self._lead = write, leading_space
        self._ranges = cython.cast(_Ranges, _Ranges(text_of) if text_of else None)
        self._output, self._digits = _Memory(_OUTPUT_SIZE + _SPARE), _Memory((4 << 16) + 4)
        self._highs, self._tails = _Memory(32 << 12), _Memory(64 << 12)
        self._known, self._credit = _Memory(128 << 12), _MOST_CREDIT
        digits, alphabet = self._digits.start, bytes_start(b"0123456789abcdef")
        at: int64_t
        for at in range(1 << 16):
            digits[4 * at], digits[4 * at + 1] = alphabet[at >> 12], alphabet[at >> 8 & 15]
            digits[4 * at + 2], digits[4 * at + 3] = alphabet[at >> 4 & 15], alphabet[at & 15]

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
        digits, highs, tails = self._digits.start, self._highs.start, self._tails.start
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
        digits, tails = self._digits.start, self._tails.start
        out, entry = self._output.start + self._used, stack + count
        if len(ranges.retired):
            ranges.retired.clear()
        later = ranges.hinted(key, stack[count - 1].target)
        while entry != stack:
            entry += -1
            prefetch(ranges.hint(key, entry[2 * ahead].source))
            range_ = ranges.hinted(key, entry[ahead].source)
            prefetch(range_)
            prefetch(_texts(range_) + 48)
            source, target = entry[0].source, entry[0].target
            range_ = _find(ranges, pid, key, source)
            out[0] = ord(" ")
            out = _put_name(self, out + lead, range_, source, digits)
            out[0] = ord("/")
            # The code fell through from the target to the later branch.
            if not _covers(later, key, target):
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
        self._put(_texts(range_), range_[0].before)
        if range_[0].shown:
            out = self._output.start + self._used
            self._used += _put_hex(out, address - range_[0].base, self._digits.start) - out
        if range_[0].after:
            self._put(_texts(range_) + range_[0].before, range_[0].after)
        return self._output.start + self._used


# These two are not methods, since Cython asks Python for an error after each method's pointer.
@cython.cfunc
@cython.inline
def _find(
    ranges: _Ranges, pid: uint64_t, key: uint64_t, address: uint64_t
) -> cython.pointer[AddressRange]:
    range_ = ranges.hinted(key, address)
    return range_ if _covers(range_, key, address) else ranges.search(pid, key, address)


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
    if before | after > 63:
        if before > 256 or after > 63:
            return writer.put_long_name(out, range_, address)
        memcpy(out + 64, _texts(range_) + 64, 192)
    number: uint64_t = address - range_[0].base & shown
    memcpy(out, _texts(range_), 64)
    out += before
    if number >> 16:
        out = _put_hex(out, number, digits)
    else:
        size: int64_t = 67 - leading_zeros(number | 1) >> 2
        memcpy(out, digits + 4 * number + (4 - size), 4)
        out += size & shown
    if after:
        memcpy(out, _texts(range_) + before, 64)
    return out + after


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _words(start: cython.p_char) -> cython.pointer[uint64_t]:
    return cython.cast(cython.pointer[uint64_t], start)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _texts(range_: cython.pointer[AddressRange]) -> cython.p_char:
    return cython.cast(cython.p_char, range_ + 1)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _covers(range_: cython.pointer[AddressRange], key: uint64_t, address: uint64_t) -> cython.bint:
    return range_[0].key == key and address - range_[0].first <= range_[0].extent


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _slot_of(word: uint64_t) -> uint64_t:
    golden_ratio: uint64_t = 0x9E3779B97F4A7C15
    return word * golden_ratio >> 52


@cython.cfunc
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
    memcpy(out + 1 + size, digits + 4 * (address & 0xFFFF), 4)
    return out + size + 5


@cython.cfunc
@cython.exceptval(check=False)
def _put_new_address(
    out: cython.p_char, address: uint64_t, slot: cython.p_char, digits: cython.p_char
) -> cython.p_char:
    memcpy(out, bytes_start(b"0x"), 2)
    end = _put_hex(out + 2, address, digits)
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

# cython: boundscheck=False, infer_types=True
"""Spells branch stacks: the hot loop of `script`. Nearly all of an entry is copied from tables."""

import mmap
from collections.abc import Callable

import cython
from cython.cimports.brstack.model.bits import bytearray_start, bytes_start, leading_zeros, prefetch
from cython.cimports.brstack.model.layout import Bytes, Entry, WritableBytes
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy

from brstack.model.runs import Buffer
from brstack.outputs.script import spelling

# Copies move whole blocks, so every buffer has this much to spare.
_SPARE = cython.declare(int64_t, 256)
_HALF = cython.declare(uint64_t, 0xFFFFFFFF)
_MOST_HELD = cython.declare(int64_t, 8 << 20)
_MOST_SPAN_BYTES = cython.declare(int64_t, 64 << 20)


@cython.final
@cython.cclass
class StackWriter:
    """Without `span_of`, addresses are bare. With it, they are spelled as their span says.

    A span is stored as five words and then its two texts. The words are: its first address; the
    key of its mappings above its extent; its base; the sizes of its texts; and whether it shows
    a number above the place of the next span in the same page.
    """

    _write: Callable[[memoryview], object]
    _span_of: Callable[[int, int], spelling.Span] | None
    _lead: int64_t
    _buffer: bytearray
    _used: int64_t
    # The four hex digits of each 16 bits.
    _digits: bytearray
    # Lossy caches, whose slots start with what they are for and end with their text's size: the
    # digits of an address above its low 16 bits, and what follows an entry's target.
    _highs: bytearray
    _tails: bytearray
    _spans: bytearray
    _spans_used: int64_t
    _first_in_page: dict[int, int]
    # The place of the span that was last found for the addresses that share each slot.
    _guesses: WritableBytes
    _places: bytearray

    def __init__(
        self,
        write: Callable[[memoryview], object],
        span_of: Callable[[int, int], spelling.Span] | None,
        leading_space: bool,
    ) -> None:
        self._write, self._span_of, self._lead = write, span_of, leading_space
        self._buffer, self._places = bytearray(), bytearray()
        self._digits = bytearray(4 << 16)
        digits, alphabet = bytearray_start(self._digits), bytes_start(b"0123456789abcdef")
        at: int64_t
        for at in range(4 << 16):
            digits[at] = alphabet[at >> 2 >> 4 * (3 - (at & 3)) & 15]
        self._highs, self._tails = bytearray(32 << 12), bytearray(64 << 12)
        self._forget_spans()

    def write(self, text: bytearray, plan: bytearray, runs: int64_t, entries: Buffer) -> None:
        """Writes `text` with stacks set into it.

        `plan` has five words a run: its stack's place in the text, its first entry, its count, its
        pid and the key of its mappings. One more word gives the text's size.
        """
        entry_bytes: Bytes = entries
        first_entry = cython.cast(cython.pointer[Entry], cython.address(entry_bytes[0]))
        step = cython.cast(cython.pointer[int64_t], bytearray_start(plan))
        done: int64_t = 0
        for _ in range(runs):
            self._put(bytearray_start(text) + done, step[0] - done)
            done = step[0]
            if self._span_of is None:
                self._put_bare(first_entry + step[1], step[2])
            else:
                self._put_spelt(first_entry + step[1], step[2], step[3], step[4])
            step += 5
        self._put(bytearray_start(text) + done, step[0] - done)
        self._flush()
        if self._spans_used > _MOST_SPAN_BYTES:
            self._forget_spans()

    @cython.cfunc
    def _make_room(self, size: int64_t) -> cython.int:
        if self._used > _MOST_HELD:
            self._flush()
        if self._used + size + _SPARE > len(self._buffer):
            self._buffer += bytes(size + _SPARE + self._used // 2)
        return 0

    def _flush(self) -> None:
        used, self._used = self._used, 0
        self._write(memoryview(self._buffer)[:used])

    @cython.cfunc
    @cython.inline
    def _room(self, size: int64_t) -> cython.p_char:
        """The end of the text, with space for this much more."""
        if self._used + size + _SPARE > len(self._buffer):
            self._make_room(size)
        return bytearray_start(self._buffer) + self._used

    @cython.cfunc
    @cython.inline
    def _put(self, text: cython.p_char, size: int64_t) -> cython.int:
        _copy(self._room(size), text, size)
        self._used += size
        return 0

    @cython.cfunc
    def _put_bare(self, stack: cython.pointer[Entry], count: int64_t) -> cython.int:
        out = self._room(96 * count)
        digits, highs = bytearray_start(self._digits), bytearray_start(self._highs)
        tails = bytearray_start(self._tails)
        at: int64_t
        for at in range(count - 1, -1, -1):
            out[0] = ord(" ")
            out = _put_address(out + 1, stack[at].source, highs, digits)
            out[0] = ord("/")
            out = _put_address(out + 1, stack[at].target, highs, digits)
            out = _put_tail(out, stack[at].flags, tails)
        self._used = out - bytearray_start(self._buffer)
        return 0

    @cython.cfunc
    def _put_spelt(
        self, stack: cython.pointer[Entry], count: int64_t, pid: uint64_t, key: uint64_t
    ) -> cython.int:
        if len(self._places) < 8 * count:
            self._places = bytearray(8 * count)
        places = cython.cast(cython.pointer[uint32_t], bytearray_start(self._places))
        guesses = cython.cast(cython.pointer[uint32_t], cython.address(self._guesses[0]))
        spans = bytearray_start(self._spans)
        size: int64_t = 96 * count
        at: int64_t
        # Separate passes let the cache misses of a large program's many addresses overlap.
        for at in range(count):
            places[2 * at] = guesses[_guess_slot(key, stack[at].source)]
            places[2 * at + 1] = guesses[_guess_slot(key, stack[at].target)]
            prefetch(spans + places[2 * at])
            prefetch(spans + places[2 * at + 1])
        for at in range(2 * count):
            address: uint64_t = _words(cython.cast(cython.p_char, stack))[at + (at >> 1)]
            if not _covers(_words(spans + places[at]), key, address):
                places[at] = guesses[_guess_slot(key, address)] = self._find(pid, key, address)
                spans = bytearray_start(self._spans)
            sizes: uint64_t = _words(spans + places[at])[3]
            size += (sizes & _HALF) + (sizes >> 32)
            prefetch(spans + places[at] + 64)
        out = self._room(size)
        digits, tails = bytearray_start(self._digits), bytearray_start(self._tails)
        lead: int64_t = self._lead
        for at in range(count - 1, -1, -1):
            out[0] = ord(" ")
            out = _put_in_span(out + lead, stack[at].source, spans + places[2 * at], digits)
            out[0] = ord("/")
            out = _put_in_span(out + 1, stack[at].target, spans + places[2 * at + 1], digits)
            out = _put_tail(out, stack[at].flags, tails)
        self._used = out - bytearray_start(self._buffer)
        return 0

    @cython.cfunc
    def _find(self, pid: uint64_t, key: uint64_t, address: uint64_t) -> int64_t:
        """The place of the address's span. Spans are cut at page boundaries, and listed by page."""
        page: uint64_t = address >> 12 ^ key << 36
        head: uint64_t = self._first_in_page.get(page, 0)
        place: uint64_t = head
        while place:
            span = _words(bytearray_start(self._spans) + place)
            if _covers(span, key, address):
                return place
            place = span[4] & _HALF
        assert self._span_of is not None
        before: bytes
        after: bytes
        first: uint64_t
        last: uint64_t
        first, last, before, base, after = self._span_of(pid, address)
        first, last = max(first, address >> 12 << 12), min(last, address | 0xFFF)
        place = self._first_in_page[page] = self._spans_used
        self._spans_used += (40 + len(before) + len(after) + 63) // 64 * 64
        if self._spans_used + _SPARE > len(self._spans):
            self._spans += bytes(self._spans_used // 2 + len(before) + len(after) + _SPARE)
        start = bytearray_start(self._spans) + place
        span = _words(start)
        span[0], span[1], span[2] = first, key << 32 | last - first, base or 0
        span[3] = len(before) | len(after) << 32
        span[4] = cython.cast(uint64_t, base is not None) << 32 | head
        memcpy(start + 40, bytes_start(before), len(before))
        memcpy(start + 40 + len(before), bytes_start(after), len(after))
        return place

    def _forget_spans(self) -> None:
        # Place 0 holds a span that covers nothing, since no key is 0.
        self._spans, self._spans_used, self._first_in_page = bytearray(4096), 64, {}
        self._guesses = memoryview(mmap.mmap(-1, 4 << 20, mmap.MAP_PRIVATE))


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _words(start: cython.p_char) -> cython.pointer[uint64_t]:
    return cython.cast(cython.pointer[uint64_t], start)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _hash(word: uint64_t, bits: int64_t) -> uint64_t:
    golden_ratio: uint64_t = 0x9E3779B97F4A7C15
    return word * golden_ratio >> 64 - bits


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _guess_slot(key: uint64_t, address: uint64_t) -> uint64_t:
    """Neighbouring code has neighbouring slots, which keeps the slots in use close together."""
    return _hash(address >> 16 ^ key << 40, 20) ^ address >> 3 & 0x1FFF


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _covers(span: cython.pointer[uint64_t], key: uint64_t, address: uint64_t) -> cython.bint:
    return span[1] >> 32 == key and address - span[0] <= span[1] & 0xFFF


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _copy(out: cython.p_char, text: cython.p_char, size: int64_t) -> cython.p_char:
    memcpy(out, text, 64)
    if size > 64:
        memcpy(out + 64, text + 64, size - 64)
    return out + size


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _put_hex(out: cython.p_char, number: uint64_t, digits: cython.p_char) -> cython.p_char:
    zeros: uint64_t = leading_zeros(number | 1) & 60
    number <<= zeros
    memcpy(out, digits + 4 * (number >> 48), 4)
    if zeros < 48:
        memcpy(out + 4, digits + 4 * (number >> 32 & 0xFFFF), 4)
        memcpy(out + 8, digits + 4 * (number >> 16 & 0xFFFF), 4)
        memcpy(out + 12, digits + 4 * (number & 0xFFFF), 4)
    return out + (16 - (zeros >> 2))


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _put_address(
    out: cython.p_char, address: uint64_t, highs: cython.p_char, digits: cython.p_char
) -> cython.p_char:
    slot = highs + 32 * _hash(address >> 16, 12)
    if _words(slot)[0] != address | 0xFFFF:
        memcpy(out, bytes_start(b"0x"), 2)
        end = _put_hex(out + 2, address, digits)
        if address >> 16:
            _words(slot)[0], _words(slot)[3] = address | 0xFFFF, end - out - 4
            memcpy(slot + 8, out, 16)
        return end
    size: int64_t = _words(slot)[3]
    memcpy(out, slot + 8, 16)
    memcpy(out + size, digits + 4 * (address & 0xFFFF), 4)
    return out + size + 4


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _put_in_span(
    out: cython.p_char, address: uint64_t, span: cython.p_char, digits: cython.p_char
) -> cython.p_char:
    base, sizes, link = _words(span)[2], _words(span)[3], _words(span)[4]
    before: int64_t = sizes & _HALF
    out = _copy(out, span + 40, before)
    out += (_put_hex(out, address - base, digits) - out) * (link >> 32)
    return _copy(out, span + 40 + before, sizes >> 32) if sizes >> 32 else out


@cython.cfunc
@cython.inline
def _put_tail(out: cython.p_char, flags: uint64_t, tails: cython.p_char) -> cython.p_char:
    # The privilege is not printed, so one of its bits can tell a filled slot from an empty one.
    flags |= 1 << 30
    slot = tails + 64 * _hash(flags, 12)
    if _words(slot)[0] != flags:
        _learn_tail(slot, flags)
    size: int64_t = slot[63]
    memcpy(out, slot + 8, 32)
    if size > 32:
        memcpy(out + 32, slot + 40, 24)
    return out + size


@cython.cfunc
def _learn_tail(slot: cython.p_char, flags: uint64_t) -> cython.int:
    text: bytes = spelling.tail(flags)
    memcpy(slot + 8, bytes_start(text), len(text))
    _words(slot)[0], slot[63] = flags, len(text)
    return 0

# cython: boundscheck=False, infer_types=True
"""Spells branch stacks: the hot loop of `script`. An entry is spelled once, and then copied."""

import contextlib
import mmap
from collections.abc import Callable

import cython
from cython.cimports.brstack.model.bits import bytearray_start, bytes_start, leading_zeros, prefetch
from cython.cimports.brstack.model.layout import Bytes, Entry, WritableBytes
from cython.cimports.brstack.model.memo import Memo, claim, clear, release
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memset

from brstack.model.runs import Buffer
from brstack.outputs.script import spelling

_HALF = cython.declare(uint64_t, 0xFFFFFFFF)
_CYCLES = cython.declare(uint64_t, spelling.CYCLES)
_PRINTED_BITS = cython.declare(uint64_t, spelling.PRINTED_BITS)
# The privilege is not printed, so its bits can mark a tag as filled, and a text as tailless.
_FILLED = cython.declare(uint64_t, 1 << 30)
_TAILLESS = cython.declare(uint64_t, 1 << 31)

# The output holds a whole batch, which another process may have to precede (see turns.py).
# A known entry and its tail fit in what is spare.
_SPARE = cython.declare(int64_t, 4096)
_OUTPUT_SIZE = cython.declare(int64_t, (4 << 20) - _SPARE)
_LONGEST_KNOWN = cython.declare(int64_t, 3968)
# Up to this many known entries stay in the processor's cache.
_FEW = cython.declare(int64_t, 4096)
_MOST_KNOWN = cython.declare(int64_t, 3 << 17)
_KNOWN_BYTES = cython.declare(int64_t, 62 << 20)
_INDEX_BITS = cython.declare(int64_t, 19)
_MOST_SPAN_BYTES = cython.declare(int64_t, 32 << 20)
_MOST_PAGES = cython.declare(uint64_t, 100_000)


@cython.final
@cython.cclass
class _Spans:
    """The spans that have been found, cut at page boundaries and listed by page.

    A span is stored as five words and then its two texts. The words are: its first address; the
    key of its mappings above its extent; its base; the sizes of its texts; and whether it shows
    a number above the place of the next span in the same page.
    """

    _span_of: Callable[[int, int], spelling.Span]
    _store: bytearray
    _pages: Memo
    _latest: uint64_t

    def __init__(self, span_of: Callable[[int, int], spelling.Span]) -> None:
        self._span_of = span_of
        self._forget()

    def __dealloc__(self) -> None:
        release(cython.address(self._pages))

    def _forget(self) -> None:
        # Place 0 holds a span that covers nothing, since no key is 0.
        self._store, self._latest = bytearray(40), 0
        clear(cython.address(self._pages))

    @cython.cfunc
    def find(self, pid: uint64_t, key: uint64_t, address: uint64_t) -> cython.pointer[uint64_t]:
        if not _covers(self._at(self._latest), key, address):
            if len(self._store) > _MOST_SPAN_BYTES or self._pages.used > _MOST_PAGES:
                self._forget()
            page = claim(cython.address(self._pages), address >> 12, 0, 0, key)
            place: uint64_t = page[0].values[0]
            while place and not _covers(self._at(place), key, address):
                place = self._at(place)[4] & _HALF
            if not place:
                place = page[0].values[0] = self._add(pid, key, address, page[0].values[0])
            self._latest = place
        return self._at(self._latest)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _at(self, place: uint64_t) -> cython.pointer[uint64_t]:
        return _words(bytearray_start(self._store) + place)

    @cython.cfunc
    def _add(self, pid: uint64_t, key: uint64_t, address: uint64_t, link: uint64_t) -> int64_t:
        before: bytes
        after: bytes
        first: uint64_t
        last: uint64_t
        first, last, before, base, after = self._span_of(pid, address)
        first, last = max(first, address >> 12 << 12), min(last, address | 0xFFF)
        place: int64_t = len(self._store)
        self._store += bytes(40) + before + after + bytes(-(len(before) + len(after)) & 7)
        span = self._at(place)
        span[0], span[1], span[2] = first, key << 32 | last - first, base or 0
        span[3] = len(before) | len(after) << 32
        span[4] = cython.cast(uint64_t, base is not None) << 32 | link
        return place


@cython.final
@cython.cclass
class StackWriter:
    """Without `span_of`, addresses are bare. With it, they are spelled as their span says.

    A known entry is stored as four words and then its text. The words are: its source; its target;
    its tag, which is the key of its mappings above its flags; and its text's size. Entries lie in
    the order in which they first came, which keeps those of one stretch of code close together.
    """

    _write: Callable[[memoryview], object]
    _spans: _Spans
    _lead: cython.bint
    # The output, the index and the known entries, one after the other.
    _memory: WritableBytes
    _mapping: mmap.mmap
    _output: cython.p_char
    _used: int64_t
    # The four hex digits of each 16 bits.
    _digits: bytearray
    # Lossy caches, whose slots start with what they are for and end with their text's size: the
    # digits of an address above its low 16 bits, and what follows an entry's target.
    _highs: bytearray
    _tails: bytearray
    # A hash table of the known entries' places. Place 0 holds an entry that matches none.
    _index: cython.pointer[uint32_t]
    _known: cython.p_char
    _known_count: int64_t
    _known_end: int64_t
    _spelt: bytearray

    def __init__(
        self,
        write: Callable[[memoryview], object],
        span_of: Callable[[int, int], spelling.Span] | None,
        leading_space: bool,
    ) -> None:
        self._write, self._lead = write, leading_space
        self._spans = cython.cast(_Spans, _Spans(span_of) if span_of else None)
        self._spelt = bytearray(_SPARE)
        self._digits = bytearray(4 << 16)
        digits, alphabet = bytearray_start(self._digits), bytes_start(b"0123456789abcdef")
        at: int64_t
        for at in range(1 << 16):
            digits[4 * at], digits[4 * at + 1] = alphabet[at >> 12], alphabet[at >> 8 & 15]
            digits[4 * at + 2], digits[4 * at + 3] = alphabet[at >> 4 & 15], alphabet[at & 15]
        self._highs, self._tails = bytearray(32 << 12), bytearray(64 << 12)
        known_at: int64_t = _OUTPUT_SIZE + _SPARE + (4 << _INDEX_BITS)
        self._mapping = mmap.mmap(-1, known_at + _KNOWN_BYTES, mmap.MAP_PRIVATE)
        # With small pages, a large program's entries miss the TLB more often than not.
        with contextlib.suppress(OSError):
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self._memory = memoryview(self._mapping)
        self._output = cython.cast(cython.p_char, cython.address(self._memory[0]))
        self._index = cython.cast(cython.pointer[uint32_t], self._output + _OUTPUT_SIZE + _SPARE)
        self._known, self._known_end = self._output + known_at, 32

    def write(self, text: bytearray, plan: bytearray, runs: int64_t, entries: Buffer) -> None:
        """Writes `text` with stacks set into it.

        `plan` has five words a run: its stack's place in the text, its first entry, its count, its
        pid and the key of its mappings. One more word gives the text's size.
        """
        entry_bytes: Bytes = entries
        first_entry = cython.cast(cython.pointer[Entry], cython.address(entry_bytes[0]))
        total: int64_t = len(entry_bytes) // cython.sizeof(Entry)
        step = cython.cast(cython.pointer[int64_t], bytearray_start(plan))
        done: int64_t = 0
        for _ in range(runs):
            self._put(bytearray_start(text) + done, step[0] - done)
            done, stack, count = step[0], first_entry + step[1], step[2]
            if self._is_full():
                memset(self._index, 0, 4 << _INDEX_BITS)
                self._known_count, self._known_end = 0, 32
            tag: uint64_t = _FILLED if self._spans is None else step[4] << 34 | _FILLED
            if self._known_count < _FEW:
                self._put_known(stack, count, step[3], tag, 0)
            elif self._spans is None:
                # Bare numbers are spelled sooner than they are found among many.
                self._put_bare(stack, count)
            else:
                self._put_known(stack, count, step[3], tag, min(32, (total - step[1] - count) // 2))
            step += 5
        self._put(bytearray_start(text) + done, step[0] - done)
        self._flush()

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _is_full(self) -> cython.bint:
        return self._known_count >= _MOST_KNOWN or self._known_end + 2 * _SPARE > _KNOWN_BYTES

    @cython.cfunc
    @cython.exceptval(-1)
    def _flush(self) -> cython.int:
        used, self._used = self._used, 0
        self._write(memoryview(self._mapping)[:used])
        return 0

    @cython.cfunc
    @cython.inline
    @cython.exceptval(-1)
    def _put(self, text: cython.p_char, size: int64_t) -> cython.int:
        while self._used + size > _OUTPUT_SIZE:
            part: int64_t = max(0, _OUTPUT_SIZE - self._used)
            memcpy(self._output + self._used, text, part)
            self._used, text, size = self._used + part, text + part, size - part
            self._flush()
        if size == 1:
            self._output[self._used] = text[0]
        else:
            memcpy(self._output + self._used, text, size)
        self._used += size
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def _put_bare(self, stack: cython.pointer[Entry], count: int64_t) -> cython.int:
        start, tails = self._output, bytearray_start(self._tails)
        digits, highs = bytearray_start(self._digits), bytearray_start(self._highs)
        at: int64_t
        while count:
            # As many as surely fit in what is spare.
            left: int64_t = max(0, count - 32)
            out = start + self._used
            for at in range(count - 1, left - 1, -1):
                out = _put_addresses(out, stack + at, highs, digits)
                out = _put_tail(out, stack[at].flags, tails)
            self._used, count = out - start, left
            if self._used > _OUTPUT_SIZE:
                self._flush()
        return 0

    @cython.cfunc
    @cython.inline
    @cython.exceptval(-1)
    def _put_known(
        self,
        stack: cython.pointer[Entry],
        count: int64_t,
        pid: uint64_t,
        owner: uint64_t,
        ahead: int64_t,
    ) -> cython.int:
        """`owner` is the tag without flags. Prefetches for the entries `ahead` further on."""
        start, known, index = self._output, self._known, self._index
        tails = bytearray_start(self._tails)
        out, end = start + self._used, start + _OUTPUT_SIZE
        entry = stack + count
        while entry != stack:
            entry += -1
            if ahead:
                prefetch(index + _home(entry + 2 * ahead, owner))
                text = known + index[_home(entry + ahead, owner)]
                prefetch(text)
                prefetch(text + 64)
                prefetch(text + 128)
            # Cycle counts would make too many different entries, so their tail comes separately.
            flags: uint64_t = entry[0].flags
            tag: uint64_t = owner | (_TAILLESS if flags & _CYCLES else flags & _PRINTED_BITS)
            slot = _home(entry, owner)
            text = known + index[slot]
            while not _holds(_words(text), entry, tag) and text != known:
                slot = slot + 1 & (1 << _INDEX_BITS) - 1
                text = known + index[slot]
            if text != known:
                out = _copy(out, text + 32, _words(text)[3], ahead)
            else:
                self._used = out - start
                self._put_new(entry, pid, tag, index + slot)
                out = start + self._used
            if flags & _CYCLES:
                out = _put_tail(out, flags, tails)
            if out - end > 0:
                self._used, out = out - start, start
                self._flush()
        self._used = out - start
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def _put_new(
        self,
        entry: cython.pointer[Entry],
        pid: uint64_t,
        tag: uint64_t,
        slot: cython.pointer[uint32_t],
    ) -> cython.int:
        size: int64_t
        text = bytearray_start(self._spelt)
        if self._spans is None:
            digits, highs = bytearray_start(self._digits), bytearray_start(self._highs)
            size = _put_addresses(text, entry, highs, digits) - text
        else:
            text[0] = ord(" ")
            size = self._spell(self._lead, pid, tag >> 34, entry[0].source)
            bytearray_start(self._spelt)[size] = ord("/")
            size = self._spell(size + 1, pid, tag >> 34, entry[0].target)
            text = bytearray_start(self._spelt)
        if not tag & _TAILLESS:
            size = _put_tail(text + size, entry[0].flags, bytearray_start(self._tails)) - text
        if size <= _LONGEST_KNOWN and not self._is_full():
            known = _words(self._known + self._known_end)
            known[0], known[1], known[2], known[3] = entry[0].source, entry[0].target, tag, size
            memcpy(known + 4, text, size)
            slot[0] = self._known_end
            self._known_count += 1
            self._known_end += 32 + (size + 15) // 16 * 16
        return self._put(text, size)

    @cython.cfunc
    def _spell(self, at: int64_t, pid: uint64_t, key: uint64_t, address: uint64_t) -> int64_t:
        """Writes an address into `_spelt`, leaving room for a tail. Gives where it ends."""
        span = self._spans.find(pid, key, address)
        before: int64_t = span[3] & _HALF
        after: int64_t = span[3] >> 32
        if at + before + after + 128 > len(self._spelt):
            self._spelt += bytes(before + after + 128)
        start, texts = bytearray_start(self._spelt), cython.cast(cython.p_char, span + 5)
        memcpy(start + at, texts, before)
        out = start + at + before
        if span[4] >> 32:
            out = _put_hex(out, address - span[2], bytearray_start(self._digits))
        memcpy(out, texts + before, after)
        return out + after - start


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
def _home(entry: cython.pointer[Entry], owner: uint64_t) -> uint64_t:
    return _hash(entry[0].source ^ entry[0].target << 23 ^ owner, _INDEX_BITS)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _holds(
    known: cython.pointer[uint64_t], entry: cython.pointer[Entry], tag: uint64_t
) -> cython.bint:
    return known[0] == entry[0].source and known[1] == entry[0].target and known[2] == tag


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _covers(span: cython.pointer[uint64_t], key: uint64_t, address: uint64_t) -> cython.bint:
    return span[1] >> 32 == key and address - span[0] <= span[1] & 0xFFF


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _copy(out: cython.p_char, text: cython.p_char, size: int64_t, varies: int64_t) -> cython.p_char:
    """Where sizes vary, copying too much costs less than a mispredicted branch."""
    memcpy(out, text, 48)
    if varies or size > 48:
        memcpy(out + 48, text + 48, 80)
        if size > 128:
            memcpy(out + 128, text + 128, size - 128)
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
def _put_addresses(
    out: cython.p_char, entry: cython.pointer[Entry], highs: cython.p_char, digits: cython.p_char
) -> cython.p_char:
    out[0] = ord(" ")
    out = _put_address(out + 1, entry[0].source, highs, digits)
    out[0] = ord("/")
    return _put_address(out + 1, entry[0].target, highs, digits)


@cython.cfunc
@cython.inline
def _put_tail(out: cython.p_char, flags: uint64_t, tails: cython.p_char) -> cython.p_char:
    flags |= _FILLED
    slot = tails + 64 * _hash(flags, 12)
    if _words(slot)[0] != flags:
        _learn_tail(slot, flags)
    size: int64_t = slot[63]
    memcpy(out, slot + 8, 32)
    if size > 32:
        memcpy(out + 32, slot + 40, 24)
    return out + size


@cython.cfunc
@cython.exceptval(-1)
def _learn_tail(slot: cython.p_char, flags: uint64_t) -> cython.int:
    text: bytes = spelling.tail(flags)
    memcpy(slot + 8, bytes_start(text), len(text))
    _words(slot)[0], slot[63] = flags, len(text)
    return 0

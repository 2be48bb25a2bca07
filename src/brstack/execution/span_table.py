# cython: boundscheck=False
"""Turns a trace's pieces into span numbers, so that what is known of a span is found only once."""

from collections import defaultdict

import cython
from cython.cimports.brstack.model.layout import Bytes, Entry
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start, new_bytes, prefetch
from cython.cimports.brstack.util.memo import Memo, claim, clear, find, home, release
from cython.cimports.libc.stdint import uint32_t, uint64_t

from brstack.execution.span import Span, walk
from brstack.model.branch import TYPE_BITS, Branch
from brstack.model.runs import CODE_32
from brstack.stream.pieces import Piece
from brstack.symbols.blocks import PAGE_SHIFT, ProcessImage, ProcessImages, pages_in, pages_of

_TYPE_BITS = cython.declare(uint64_t, TYPE_BITS)
# A memo's key ends with the table's key, above the branch's type or this.
_NO_BRANCH = cython.declare(uint64_t, 1)
_MOST_KEPT = 200_000
_FEW_SPANS = cython.declare(uint64_t, 4096)
_Key = tuple[int, int, int, int]


@cython.final
@cython.cclass
class SpanTable:
    """Numbers each different span, so that a loop's body is decoded only once.

    Span numbers travel as bytes of native 32-bit words, and index `spans`.

    Unless it `keeps_all`, a number's span is there only until the next call of `numbers`.
    """

    keeps_all = cython.declare(cython.bint, visibility="public")
    spans = cython.declare(list[Span], visibility="readonly")
    # The spans with errors, until the caller takes them.
    flawed = cython.declare(list[Span], visibility="readonly")
    first_kept = cython.declare(cython.Py_ssize_t, visibility="readonly")
    _images: ProcessImages
    _memo: Memo
    _counts: bytearray
    _has_error: bytearray
    _changes_seen: dict[int, int]
    _by_page: dict[int, defaultdict[int, list[_Key]]]

    def __init__(self, images: ProcessImages) -> None:
        self.spans, self.flawed = [], []
        self._images = images
        self._counts, self._has_error = bytearray(), bytearray()
        self._changes_seen, self._by_page = {}, {}
        clear(cython.address(self._memo))

    def __dealloc__(self) -> None:
        release(cython.address(self._memo))

    def add(self, span: Span) -> int:
        self.spans.append(span)
        self._has_error.append(bool(span.error))
        count: uint32_t = len(span.sizes)
        self._counts += new_bytes(cython.cast(cython.p_char, cython.address(count)), 4)
        return len(self.spans) - 1

    def numbers(self, piece: Piece) -> bytes:
        """One for each entry, and one more if the piece goes on after the last."""
        table = self._images.table(piece.pid, bool(piece.flags & CODE_32))
        if len(self.spans) - self.first_kept > _MOST_KEPT and not self.keeps_all:
            self._forget_all(table)
        self._catch_up(table)
        entries: Bytes = piece.entries
        entry = cython.cast(cython.pointer[Entry], cython.address(entries[0]))
        count: uint64_t = len(entries) // cython.sizeof(Entry)
        at: uint64_t = piece.start
        end: uint64_t = piece.end
        has_tail: cython.bint = end != (entry[count - 1].target if count else at)
        result = new_bytes(cython.NULL, 4 * (count + has_tail))
        number = cython.cast(cython.pointer[uint32_t], bytes_start(result))
        owner: uint64_t = table.key << 32
        index: uint64_t
        memo = cython.address(self._memo)
        # A small table is in the processor's caches already.
        looks_ahead: uint64_t = count if memo[0].used > _FEW_SPANS else 0
        for index in range(count):
            if index + 16 < looks_ahead:
                start: uint64_t = entry[index + 15].target
                later = entry + (index + 16)
                kind: uint64_t = owner | later[0].flags & _TYPE_BITS
                prefetch(home(memo, start, later[0].source, later[0].target, kind))
            kind = owner | entry[index].flags & _TYPE_BITS
            number[index] = self._number(table, at, entry[index].source, entry[index].target, kind)
            at = entry[index].target
        if has_tail:
            number[count] = self._number(table, at, end, 0, owner | _NO_BRANCH)
        return result

    def count(self, numbers: bytes) -> int:
        """How many instructions these spans hold."""
        return self.locate(numbers, 2**64 - 1)[1]

    def errors(self, numbers: bytes) -> int:
        """How many of these spans have an error."""
        number = cython.cast(cython.pointer[uint32_t], bytes_start(numbers))
        has_error = bytearray_start(self._has_error)
        total: uint64_t = 0
        index: uint64_t
        for index in range(len(numbers) // cython.sizeof(uint32_t)):
            total += has_error[number[index]]
        return total

    def locate(self, numbers: bytes, instruction: uint64_t) -> tuple[int, int]:
        """Which of these spans holds an instruction, and how many are in the earlier ones."""
        number = cython.cast(cython.pointer[uint32_t], bytes_start(numbers))
        counts = cython.cast(cython.pointer[uint32_t], bytearray_start(self._counts))
        size: uint64_t = len(numbers) // 4
        before: uint64_t = 0
        index: uint64_t = 0
        while index < size and before + counts[number[index]] <= instruction:
            before += counts[number[index]]
            index += 1
        return index, before

    @cython.cfunc
    @cython.inline
    @cython.exceptval(0xFFFFFFFF, check=False)
    def _number(
        self,
        table: ProcessImage,
        start: uint64_t,
        source: uint64_t,
        target: uint64_t,
        kind: uint64_t,
    ) -> uint32_t:
        # The value is the number plus one, and is 0 if the span is new or its code has changed.
        known: uint64_t = find(cython.address(self._memo), start, source, target, kind)[0].values[0]
        return known - 1 if known else self._walk(table, start, source, target, kind)

    @cython.cfunc
    def _walk(
        self,
        table: ProcessImage,
        start: uint64_t,
        source: uint64_t,
        target: uint64_t,
        kind: uint64_t,
    ) -> uint32_t:
        branch = None if kind & _NO_BRANCH else Branch(source, target, kind & _TYPE_BITS)
        span = walk(table, start, branch, source)
        if span.error:
            self.flawed.append(span)
        number: uint32_t = self.add(span)
        claim(cython.address(self._memo), start, source, target, kind)[0].values[0] = number + 1
        by_page, key = self._by_page[table.key], (start, source, target, kind)
        for page in {*pages_of(start, span.end + 1), target >> PAGE_SHIFT}:
            by_page[page].append(key)
        return number

    @cython.cfunc
    def _forget_all(self, table: ProcessImage) -> cython.void:
        """Frees the spans of ended processes and old code. Those that recur get new numbers."""
        blank = Span(0, b"", b"", None, None, "", table, table.space)
        self.spans[self.first_kept :] = [blank] * (len(self.spans) - self.first_kept)
        self.first_kept = len(self.spans)
        self._changes_seen, self._by_page = {}, {}
        clear(cython.address(self._memo))

    @cython.cfunc
    def _catch_up(self, table: ProcessImage) -> cython.void:
        """Forgets the spans whose code, or whose target's, has changed."""
        if table.key not in self._by_page:
            self._by_page[table.key], self._changes_seen[table.key] = defaultdict(list), 0
        by_page = self._by_page[table.key]
        for low, high in table.changes[self._changes_seen[table.key] :]:
            for page in pages_in(by_page, pages_of(low, high)):
                kept = []
                for key in by_page[page]:
                    start, source, target, kind = key
                    if (start < high and low < max(start, source) + 16) or low <= target < high:
                        cell = find(cython.address(self._memo), start, source, target, kind)
                        cell[0].values[0] = 0
                    else:
                        kept.append(key)
                by_page[page] = kept
        self._changes_seen[table.key] = len(table.changes)

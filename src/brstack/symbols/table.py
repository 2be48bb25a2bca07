# cython: boundscheck=False
"""From an offset in an image to its symbol, with the choices that perf makes among aliases."""

from collections.abc import Callable

import cython
from cython.cimports.brstack.util.bits import bytearray_words
from cython.cimports.libc.stdint import uint64_t

from brstack.util.rows import Rows

SYMBOL_COLUMNS = ("start", "size", "name", "rank")
# A symbol's rank is its ELF binding, plus a multiple of SOURCE for the table that it came from.
GLOBAL = 1
WEAK = 2
SOURCE = 16

# What a section's symbols may be.
NOTHING = 0
TYPED = 1
LABELS_TOO = 2


@cython.final
@cython.cclass
class SymbolTable:
    """Takes rows of (start, size, name, rank), where `format_name` turns a name into text.

    Aliases share a place, and places are numbered from 1. A name is spelt, and an alias chosen,
    only when its place is first found: most of a large program's symbols never are.
    """

    symbols: Rows
    format_name: Callable[[int], bytes]
    names: list[bytes | None]
    count: cython.Py_ssize_t
    store: bytearray
    starts: cython.pointer[uint64_t]
    ends: cython.pointer[uint64_t]
    # The furthest end of this and all earlier places.
    reaches: cython.pointer[uint64_t]
    # Each place's first row in `symbols`.
    firsts: cython.pointer[uint64_t]

    def __init__(self, symbols: Rows, format_name: Callable[[int], bytes]) -> None:
        if symbols.columns != SYMBOL_COLUMNS:
            raise ValueError("not a table of symbols")
        self.symbols = symbols.sorted("start")
        self.format_name = format_name
        total: uint64_t = len(symbols)
        self.store = bytearray(32 * (total + 2))
        self.starts = bytearray_words(self.store)
        self.ends = self.starts + (total + 2)
        self.reaches = self.ends + (total + 2)
        self.firsts = self.reaches + (total + 2)
        cells: cython.pointer[uint64_t] = bytearray_words(self.symbols.data)
        place: cython.Py_ssize_t = 0
        row: uint64_t
        for row in range(total):
            if not row or cells[4 * row] != self.starts[place]:
                place += 1
                self.starts[place] = cells[4 * row]
                self.firsts[place] = row
        self.count = place
        self.firsts[place + 1] = total
        self.starts[place + 1] = (self.starts[place] + 4095) // 4096 * 4096 + 4096
        for place in range(1, self.count + 1):
            self.reaches[place] = self.reaches[place - 1]
            for row in range(self.firsts[place], self.firsts[place + 1]):
                symbol: cython.pointer[uint64_t] = cells + 4 * row
                # Of a table's aliases that have no size, the last runs up to the next place.
                last: cython.bint = row + 1 == self.firsts[place + 1]
                if not symbol[1] and (last or (symbol[3] ^ symbol[7]) >> 4):
                    symbol[1] = self.starts[place + 1] - symbol[0]
                self.reaches[place] = max(self.reaches[place], symbol[0] + symbol[1])
        self.names = [None] * (self.count + 1)

    def __len__(self) -> int:
        return self.count

    @cython.cfunc
    @cython.inline
    def nearest(self, offset: uint64_t) -> cython.Py_ssize_t:
        """The last place that starts at or below the offset, or 0."""
        place: cython.Py_ssize_t = 0
        span: cython.Py_ssize_t = self.count + 1
        while span > 1:
            half: cython.Py_ssize_t = span >> 1
            place += half if self.starts[place + half] <= offset else 0
            span -= half
        return place

    @cython.ccall
    def find(self, offset: uint64_t) -> cython.Py_ssize_t:
        """The innermost place that holds the offset, or 0."""
        place: cython.Py_ssize_t = self.nearest(offset)
        while place and offset < self.reaches[place]:
            if offset < self.end(place):
                return place
            place -= 1
        return 0

    def outermost(self, place: cython.Py_ssize_t) -> int:
        """The place itself, or the function in which it is only a label."""
        self.check(place)
        start: uint64_t = self.starts[place]
        earlier: cython.Py_ssize_t = place - 1
        while earlier and start < self.reaches[earlier]:
            if start < self.end(earlier):
                place = earlier
            earlier -= 1
        return place

    def surroundings(self, offset: uint64_t) -> tuple[int, int, bytes, int | None]:
        """How many offsets below and above surely share the symbol; its name; the offset."""
        place: cython.Py_ssize_t = self.find(offset)
        nearest: cython.Py_ssize_t = self.nearest(offset)
        first: uint64_t = offset
        last: uint64_t = ~cython.cast(uint64_t, 0)
        if nearest < self.count:
            last = self.starts[nearest + 1] - 1
        if place:
            last = min(last, self.end(place) - 1)
        if place == nearest:
            first = self.starts[place]
        elif not place and self.reaches[nearest] <= offset:
            first = max(self.starts[nearest], self.reaches[nearest])
        if not place:
            return offset - first, last - offset, b"[unknown]", None
        return offset - first, last - offset, self.name(place), offset - self.starts[place]

    def find_all(self, offsets: Rows) -> Rows:
        places = Rows.join(offsets)
        cells: cython.pointer[uint64_t] = bytearray_words(places.data)
        row: cython.Py_ssize_t
        for row in range(len(places)):
            cells[row] = self.find(cells[row])
        return places

    def start(self, place: cython.Py_ssize_t) -> int:
        self.check(place)
        return self.starts[place]

    @cython.ccall
    def end(self, place: cython.Py_ssize_t) -> uint64_t:
        self.check(place)
        if not self.ends[place]:
            # Choosing among aliases spells them, which is needless if their sizes agree.
            cells: cython.pointer[uint64_t] = bytearray_words(self.symbols.data)
            size: uint64_t = cells[4 * self.firsts[place] + 1]
            row: uint64_t
            for row in range(self.firsts[place] + 1, self.firsts[place + 1]):
                if cells[4 * row + 1] != size:
                    size = self.chosen(place)[1]
                    break
            self.ends[place] = self.starts[place] + size
        return self.ends[place]

    @cython.ccall
    def name(self, place: cython.Py_ssize_t) -> bytes:
        self.check(place)
        name = self.names[place]
        if name is None:
            name = self.names[place] = self.format_name(self.chosen(place)[2])
        return name

    def symbol(self, offset: uint64_t) -> bytes:
        place: cython.Py_ssize_t = self.find(offset)
        return self.name(place) if place else b"[unknown]"

    def symoff(self, offset: uint64_t) -> bytes:
        place: cython.Py_ssize_t = self.find(offset)
        if not place:
            return b"[unknown]"
        return b"%b+0x%x" % (self.name(place), offset - self.starts[place])

    @cython.cfunc
    @cython.inline
    def check(self, place: cython.Py_ssize_t) -> cython.int:
        if not 0 < place <= self.count:
            raise IndexError(place)
        return 0

    @cython.cfunc
    def chosen(self, place: cython.Py_ssize_t) -> cython.pointer[uint64_t]:
        cells: cython.pointer[uint64_t] = bytearray_words(self.symbols.data)
        best: cython.pointer[uint64_t] = cells + 4 * self.firsts[place]
        row: uint64_t
        for row in range(self.firsts[place] + 1, self.firsts[place + 1]):
            if self.beats(cells + 4 * row, best):
                best = cells + 4 * row
        return best

    @cython.cfunc
    def beats(self, new: cython.pointer[uint64_t], old: cython.pointer[uint64_t]) -> cython.bint:
        if (new[1] == 0) != (old[1] == 0):
            return new[1] != 0
        if _strength(new[3]) != _strength(old[3]):
            return _strength(new[3]) > _strength(old[3])
        if new[2] == old[2]:
            return False
        old_name = self.format_name(old[2])
        new_merit, old_merit = _merit(self.format_name(new[2])), _merit(old_name)
        if new_merit != old_merit:
            return new_merit > old_merit
        return old_name.startswith((b"SyS", b"compat_SyS"))


@cython.cfunc
def _strength(rank: uint64_t) -> cython.int:
    return 2 if rank & 15 == 1 else 0 if rank & 15 == 2 else 1


def locate(places: Rows, tables: list[SymbolTable], spans: list[Rows]) -> Rows:
    """Finds many symbols at once, for rows of a binary's number and an offset in it.

    Each binary has a symbol table and a shift table. In the result, `symbol` is 0 where there is
    none, and `symbol_offset` is then the address. An offset with no shift is its own address.
    """
    if places.width != 2 or {rows.width for rows in spans} - {3}:
        raise ValueError("not a table of places and tables of spans")
    result = bytearray(32 * len(places))
    cells: cython.pointer[uint64_t] = bytearray_words(places.data)
    output: cython.pointer[uint64_t] = bytearray_words(result)
    span_data: list[bytearray] = [rows.data for rows in spans]
    image_count: uint64_t = min(len(tables), len(spans))
    row: cython.Py_ssize_t
    at: cython.Py_ssize_t
    for row in range(len(places)):
        image: uint64_t = cells[2 * row]
        offset: uint64_t = cells[2 * row + 1]
        if image >= image_count:
            raise IndexError(image)
        address: uint64_t = offset
        span: cython.pointer[uint64_t] = bytearray_words(span_data[image])
        for at in range(0, len(span_data[image]) // 8, 3):
            if offset - span[at] < span[at + 1]:
                address += span[at + 2]
                break
        table: SymbolTable = tables[image]
        place: cython.Py_ssize_t = table.find(offset)
        output[4 * row] = image
        output[4 * row + 1] = place
        output[4 * row + 2] = offset - table.starts[place] if place else address
        output[4 * row + 3] = address
    return Rows(("binary", "symbol", "symbol_offset", "address"), result)


def _merit(name: bytes) -> tuple[int, int]:
    """Fewer leading underscores are better, and then a longer name."""
    return len(name.lstrip(b"_")) - len(name), len(name)


def scan_elf_symbols(
    table: Rows, strings: bytes, sections: Rows, source: uint64_t, marked: bool, thumb: bool
) -> Rows:
    """Picks the functions, objects and labels out of a little-endian, 64-bit symbol table.

    `sections` holds what each section's symbols may be, and the shift from address to offset.
    A name is its place in `strings`, with `source` above it. Labels that start with `$` only mark
    code and data if `marked`, and an odd function is one byte lower if `thumb`.
    """
    if table.width != 3 or sections.width != 2:
        raise ValueError("not a table of symbols and one of sections")
    result = bytearray(32 * len(table))
    output: cython.pointer[uint64_t] = bytearray_words(result)
    cells: cython.pointer[uint64_t] = bytearray_words(table.data)
    rules: cython.pointer[uint64_t] = bytearray_words(sections.data)
    text = cython.cast(cython.p_char, strings)
    text_size: uint64_t = len(strings)
    section_count: uint64_t = min(len(sections), 0xFF00)
    skip_marks: cython.bint = marked
    clear_odd: cython.bint = thumb
    kept: cython.Py_ssize_t = 0
    row: cython.Py_ssize_t
    for row in range(len(table)):
        word: uint64_t = cells[3 * row]
        name: uint64_t = word << 32 >> 32
        kind: uint64_t = word >> 32 & 15
        section: uint64_t = word >> 48
        if not 0 < name < text_size or section >= section_count or not rules[2 * section]:
            continue
        if kind == 0:
            hidden: cython.bint = (word >> 40 & 3) in (1, 2)
            if hidden or rules[2 * section] != 2 or (skip_marks and text[name] == ord("$")):
                continue
        elif kind not in (1, 2, 10):  # STT_OBJECT, STT_FUNC, STT_GNU_IFUNC
            continue
        address: uint64_t = cells[3 * row + 1]
        if clear_odd and kind == 2:
            address -= address & 1
        output[4 * kept] = address + rules[2 * section + 1]
        output[4 * kept + 1] = cells[3 * row + 2]
        output[4 * kept + 2] = source << 32 | name
        output[4 * kept + 3] = source << 4 | (word >> 36 & 15)
        kept += 1
    del result[32 * kept :]
    return Rows(SYMBOL_COLUMNS, result)


def scan_kallsyms(text: bytes, module: bytes) -> Rows:
    """Picks the code and data of a module such as `[ext4]`, or with no module the kernel's own.

    A name is its place in the text. Addresses of 0, which hide the real ones, are left out.
    """
    lines: cython.Py_ssize_t = text.count(b"\n") + 1
    result = bytearray(32 * lines)
    output: cython.pointer[uint64_t] = bytearray_words(result)
    letters = cython.cast(cython.p_uchar, text)
    size: cython.Py_ssize_t = len(text)
    kept: cython.Py_ssize_t = 0
    at: cython.Py_ssize_t = 3 if text.startswith(b"\xef\xbb\xbf") else 0
    while at < size:
        address: uint64_t = 0
        while ord("0") <= letters[at] <= ord("9") or ord("a") <= letters[at] <= ord("f"):
            address = address << 4 | (letters[at] & 15) + 9 * (letters[at] >> 6)
            at += 1
        if address and at + 3 < size and letters[at] == letters[at + 2] == ord(" "):
            kind: cython.uchar = letters[at + 1]
            at += 3
            name: cython.Py_ssize_t = at
            while letters[at] > ord(" "):
                at += 1
            wanted: cython.bint = kind in b"TtWwDdBb" and at > name and letters[name] != ord("$")
            while letters[at] in b" \t":
                at += 1
            if wanted and (text.startswith(module, at) if module else letters[at] != ord("[")):
                output[4 * kept] = address
                output[4 * kept + 2] = name
                output[4 * kept + 3] = WEAK if kind == ord("W") else kind < ord("a")
                kept += 1
        while at < size and letters[at] != ord("\n"):
            at += 1
        at += 1
    del result[32 * kept :]
    return Rows(SYMBOL_COLUMNS, result)

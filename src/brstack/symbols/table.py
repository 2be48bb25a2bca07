# cython: boundscheck=False
"""From an offset in an image to its symbol, with the choices that perf makes among aliases."""

import re
from collections.abc import Callable, Sequence

import cython
from cython.cimports.brstack.symbols.runtime import bounded_length
from cython.cimports.brstack.symbols.symbol import Symbol
from cython.cimports.brstack.util.bits import bytearray_words
from cython.cimports.libc.stdint import uint64_t

from brstack.util.rows import Rows

SYMBOL_COLUMNS = ("start", "size", "name", "rank")
# A symbol's rank is its ELF binding, plus a multiple of SOURCE for the table that it came from.
# The upper half numbers a local symbol's source file.
GLOBAL = 1
WEAK = 2
SOURCE = 16
# This bit marks the resolver of an indirect function.
INDIRECT_BIT = 8

# How compilers and BOLT name the code that they move out of a function.
_COLD_PART = re.compile(rb"\.(?:cold|warm|eh|__part)(?:\.\d+)?$")


@cython.final
@cython.cclass
class SymbolTable:
    """Finds the symbol that holds an offset in one image.

    Aliases, which start together, share an index, and indices count from 1. An alias is chosen, and
    its `name` turned into text by `format_name`, only when it is first found: most of a large
    program's symbols never are.

    It takes `symbols` over, and may change their sizes. `strings` are ELF string tables.
    A `name` whose upper half numbers one of them is a place in it, and `spell` turns what is there
    into text. `implemented` gives, by the offset of each implementation of an indirect function,
    that function's names.
    """

    table: Rows
    symbols: cython.pointer[Symbol]
    format_name: Callable[[int], bytes]
    names: list[bytes | None]
    strings: tuple[bytes, ...]
    spell: Callable[[bytes], bytes]
    # Each row's name as a hash, once a symbol has been sought by its name.
    hashes: bytearray
    count: cython.Py_ssize_t
    store: bytearray
    starts: cython.pointer[uint64_t]
    ends: cython.pointer[uint64_t]
    # The furthest end of this and all earlier symbols.
    reaches: cython.pointer[uint64_t]
    # Each index's first row in `symbols`.
    firsts: cython.pointer[uint64_t]
    wholes: cython.pointer[uint64_t]
    # For each stretch of `1 << stretch_bits` offsets, the last symbol that starts below it.
    stretch_store: bytearray
    stretches: cython.pointer[uint64_t]
    stretch_bits: cython.int
    stretch_count: uint64_t
    implemented: Callable[[], dict[int, list[int]]]

    def __init__(
        self,
        symbols: Rows,
        format_name: Callable[[int], bytes],
        strings: Sequence[bytes] = (),
        spell: Callable[[bytes], bytes] = bytes,
        implemented: Callable[[], dict[int, list[int]]] = dict,
    ) -> None:
        if symbols.columns != SYMBOL_COLUMNS:
            raise ValueError("not a table of symbols")
        self.table = symbols if _is_sorted(symbols) else symbols.sorted("start")
        self.symbols = cython.cast(cython.pointer[Symbol], bytearray_words(self.table.data))
        self.format_name, self.strings, self.spell = format_name, tuple(strings), spell
        self.hashes, self.implemented = bytearray(), implemented
        total: uint64_t = len(symbols)
        self.store = bytearray(40 * (total + 2))
        self.starts = bytearray_words(self.store)
        self.ends = self.starts + (total + 2)
        self.reaches = self.ends + (total + 2)
        self.firsts = self.reaches + (total + 2)
        self.wholes = self.firsts + (total + 2)
        index: cython.Py_ssize_t = 0
        row: uint64_t
        for row in range(total):
            if not row or self.symbols[row].start != self.starts[index]:
                index += 1
                self.starts[index] = self.symbols[row].start
                self.firsts[index] = row
        self.count = index
        self.firsts[index + 1] = total
        self.starts[index + 1] = (self.starts[index] + 4095) // 4096 * 4096 + 4096
        for index in range(1, self.count + 1):
            self.reaches[index] = self.reaches[index - 1]
            for row in range(self.firsts[index], self.firsts[index + 1]):
                symbol = self.symbols + row
                # Of a table's aliases that have no size, the last runs up to the next symbol.
                last: cython.bint = row + 1 == self.firsts[index + 1]
                if not symbol[0].size and (last or (symbol[0].rank ^ symbol[1].rank) & 0xF0):
                    symbol[0].size = self.starts[index + 1] - symbol[0].start
                self.reaches[index] = max(self.reaches[index], symbol[0].start + symbol[0].size)
        self.names = [None] * (self.count + 1)
        self.divide()

    @cython.cfunc
    def divide(self) -> cython.void:
        """Spares `nearest` most of its steps, each of which would miss the cache."""
        extent: uint64_t = self.starts[self.count] - self.starts[1] if self.count else 0
        self.stretch_bits = 0
        while extent >> self.stretch_bits > cython.cast(uint64_t, self.count // 2 + 1):
            self.stretch_bits += 1
        self.stretch_count = (extent >> self.stretch_bits) + 1
        self.stretch_store = bytearray(8 * (self.stretch_count + 1))
        self.stretches = bytearray_words(self.stretch_store)
        index: cython.Py_ssize_t
        stretch: uint64_t
        for index in range(1, self.count + 1):
            self.stretches[(self.starts[index] - self.starts[1] >> self.stretch_bits) + 1] = index
        for stretch in range(self.stretch_count):
            self.stretches[stretch + 1] = max(self.stretches[stretch + 1], self.stretches[stretch])

    def __len__(self) -> int:
        return self.count

    @cython.cfunc
    @cython.inline
    def nearest(self, offset: uint64_t) -> cython.Py_ssize_t:
        """The last symbol that starts at or below the offset, or 0."""
        if not self.count or offset < self.starts[1]:
            return 0
        stretch: uint64_t = offset - self.starts[1] >> self.stretch_bits
        if stretch >= self.stretch_count:
            return self.count
        index: cython.Py_ssize_t = self.stretches[stretch]
        span: cython.Py_ssize_t = self.stretches[stretch + 1] - index + 1
        while span > 1:
            half: cython.Py_ssize_t = span >> 1
            index += half if self.starts[index + half] <= offset else 0
            span -= half
        return index

    @cython.ccall
    def find(self, offset: uint64_t) -> cython.Py_ssize_t:
        """The innermost symbol that holds the offset, or 0."""
        index: cython.Py_ssize_t = self.nearest(offset)
        while index and offset < self.reaches[index]:
            if offset < self.end(index):
                return index
            index -= 1
        return 0

    def outermost(self, index: cython.Py_ssize_t) -> int:
        """The symbol itself, or the function in which it is only a label."""
        self.check(index)
        start: uint64_t = self.starts[index]
        earlier: cython.Py_ssize_t = index - 1
        while earlier and start < self.reaches[earlier]:
            if start < self.end(earlier):
                index = earlier
            earlier -= 1
        return index

    @cython.ccall
    def whole(self, index: cython.Py_ssize_t) -> cython.Py_ssize_t:
        """The symbol itself, or the function of which it is a cold part."""
        self.check(index)
        if not self.wholes[index]:
            self.wholes[index] = index
            row: uint64_t
            for row in range(self.firsts[index], self.firsts[index + 1]):
                name = self.raw(self.symbols[row].name)
                if b"." in name and (part := _COLD_PART.search(name)):
                    file: uint64_t = self.symbols[row].rank >> 32
                    self.wholes[index] = self.named(name[: part.start()], file) or index
                    break
        return self.wholes[index]

    def aliases(self, index: cython.Py_ssize_t) -> list[bytes]:
        """All the names that start at a symbol's offset, as the file has them."""
        self.check(index)
        rows = range(self.firsts[index], self.firsts[index + 1])
        return [self.raw(self.symbols[row].name) for row in rows]

    def indirect_names(self, index: cython.Py_ssize_t) -> list[bytes]:
        """Those of the indirect functions that the symbol is an implementation of."""
        return [self.raw(name) for name in self.implemented().get(self.start(index), ())]

    def mangled(self, index: cython.Py_ssize_t) -> bytes:
        self.check(index)
        return self.raw(self.chosen(index).name)

    @cython.cfunc
    def text(self, name: uint64_t) -> bytes:
        is_string: cython.bint = name >> 32 < cython.cast(uint64_t, len(self.strings))
        return self.spell(self.raw(name)) if is_string else self.format_name(name)

    @cython.cfunc
    def raw(self, name: uint64_t) -> bytes:
        if name >> 32 >= cython.cast(uint64_t, len(self.strings)):
            return self.format_name(name)
        start: cython.p_char = self.string(name)
        return cython.cast(bytes, start[: bounded_length(start, 1 << 20)])

    @cython.cfunc
    def string(self, name: uint64_t) -> cython.p_char:
        text: bytes = self.strings[name >> 32]
        at: cython.Py_ssize_t = min(name << 32 >> 32, cython.cast(uint64_t, len(text)))
        return cython.cast(cython.p_char, text) + at

    @cython.cfunc
    def hashed(self, name: uint64_t) -> uint64_t:
        if name >> 32 >= cython.cast(uint64_t, len(self.strings)):
            spelled: bytes = self.format_name(name)
            return _hash(cython.cast(cython.p_char, spelled))
        return _hash(self.string(name))

    @cython.cfunc
    def named(self, name: bytes, file: uint64_t) -> cython.Py_ssize_t:
        """The one symbol that the name means in that source file, or 0."""
        total: cython.Py_ssize_t = len(self.table)
        row: cython.Py_ssize_t
        hashes: cython.pointer[uint64_t]
        if not self.hashes:
            self.hashes = bytearray(8 * total)
            hashes = bytearray_words(self.hashes)
            for row in range(total):
                hashes[row] = self.hashed(self.symbols[row].name)
        hashes = bytearray_words(self.hashes)
        wanted: uint64_t = _hash(cython.cast(cython.p_char, name))
        by_file: dict[int, set[int]] = {}
        for row in range(total):
            if hashes[row] == wanted and self.raw(self.symbols[row].name) == name:
                found = by_file.setdefault(self.symbols[row].rank >> 32, set())
                found.add(self.nearest(self.symbols[row].start))
        found = by_file.get(file) or by_file.get(0) or set().union(*by_file.values())
        return found.pop() if len(found) == 1 else 0

    def surroundings(self, offset: uint64_t) -> tuple[int, int, bytes, int | None]:
        """How many offsets below and above surely share the symbol; its name; the offset."""
        index: cython.Py_ssize_t = self.find(offset)
        nearest: cython.Py_ssize_t = self.nearest(offset)
        first: uint64_t = offset
        last: uint64_t = ~cython.cast(uint64_t, 0)
        if nearest < self.count:
            last = self.starts[nearest + 1] - 1
        if index:
            last = min(last, self.end(index) - 1)
        if index == nearest:
            first = self.starts[index]
        elif not index and self.reaches[nearest] <= offset:
            first = max(self.starts[nearest], self.reaches[nearest])
        if not index:
            return offset - first, last - offset, b"[unknown]", None
        return offset - first, last - offset, self.name(index), offset - self.starts[index]

    def find_all(self, offsets: Rows) -> Rows:
        found = Rows.join(offsets)
        cells: cython.pointer[uint64_t] = bytearray_words(found.data)
        row: cython.Py_ssize_t
        for row in range(len(found)):
            cells[row] = self.find(cells[row])
        return found

    def start(self, index: cython.Py_ssize_t) -> int:
        self.check(index)
        return self.starts[index]

    @cython.ccall
    def end(self, index: cython.Py_ssize_t) -> uint64_t:
        self.check(index)
        if not self.ends[index]:
            # Choosing among aliases spells them, which is needless if their sizes agree.
            size: uint64_t = self.symbols[self.firsts[index]].size
            row: uint64_t
            for row in range(self.firsts[index] + 1, self.firsts[index + 1]):
                if self.symbols[row].size != size:
                    size = self.chosen(index).size
                    break
            self.ends[index] = self.starts[index] + size
        return self.ends[index]

    @cython.ccall
    def name(self, index: cython.Py_ssize_t) -> bytes:
        self.check(index)
        name = self.names[index]
        if name is None:
            name = self.names[index] = self.text(self.chosen(index).name)
        return name

    @cython.cfunc
    @cython.inline
    def check(self, index: cython.Py_ssize_t) -> cython.int:
        if not 0 < index <= self.count:
            raise IndexError(index)
        return 0

    @cython.cfunc
    def chosen(self, index: cython.Py_ssize_t) -> Symbol:
        """The alias that perf would show."""
        best: Symbol = self.symbols[self.firsts[index]]
        row: uint64_t
        for row in range(self.firsts[index] + 1, self.firsts[index + 1]):
            if self.beats(self.symbols[row], best):
                best = self.symbols[row]
        return best

    @cython.cfunc
    def beats(self, new: Symbol, old: Symbol) -> cython.bint:
        if (new.size == 0) != (old.size == 0):
            return new.size != 0
        if _strength(new.rank) != _strength(old.rank):
            return _strength(new.rank) > _strength(old.rank)
        if new.name == old.name or self.raw(new.name) == self.raw(old.name):
            return False
        old_name = self.text(old.name)
        new_merit, old_merit = _merit(self.text(new.name)), _merit(old_name)
        if new_merit != old_merit:
            return new_merit > old_merit
        return old_name.startswith((b"SyS", b"compat_SyS"))


@cython.cfunc
def _is_sorted(symbols: Rows) -> cython.bint:
    rows = cython.cast(cython.pointer[Symbol], bytearray_words(symbols.data))
    count: cython.Py_ssize_t = len(symbols)
    row: cython.Py_ssize_t = 1
    while row < count and rows[row - 1].start <= rows[row].start:
        row += 1
    return row >= count


@cython.cfunc
def _hash(name: cython.p_char) -> uint64_t:
    """Of its length and eight of its letters, since every name of a table is hashed at once."""
    length: cython.Py_ssize_t = bounded_length(name, 1024)
    result: uint64_t = length
    step: cython.Py_ssize_t
    for step in range(8):
        result = result * 131 + name[length * step >> 3]
    return result


@cython.cfunc
def _strength(rank: uint64_t) -> cython.int:
    return 2 if rank & 15 == 1 else 0 if rank & 15 == 2 else 1


def locate(
    places: Rows,
    tables: list[SymbolTable],
    shifts: list[Rows],
    unnamed: Callable[[int], SymbolTable] | None = None,
) -> Rows:
    """Finds many symbols at once, for rows of a binary's number and an offset in it.

    Each binary has a symbol table and a shift table. In the result, `symbol` is 0 where there is
    none, and `symbol_offset` is then the address. An offset with no shift is its own address.

    With `unnamed`, which gives a binary's functions that have no symbol, each place stands for its
    whole function: `symbol_offset` is 0, or the address at which such a function starts.
    """
    if places.width != 2 or {rows.width for rows in shifts} - {3}:
        raise ValueError("not a table of places and tables of spans")
    result = bytearray(32 * len(places))
    cells: cython.pointer[uint64_t] = bytearray_words(places.data)
    output: cython.pointer[uint64_t] = bytearray_words(result)
    shift_data: list[bytearray] = [rows.data for rows in shifts]
    image_count: uint64_t = min(len(tables), len(shifts))
    nameless: list[SymbolTable | None] = [None] * len(tables)
    row: cython.Py_ssize_t
    at: cython.Py_ssize_t
    for row in range(len(places)):
        image: uint64_t = cells[2 * row]
        offset: uint64_t = cells[2 * row + 1]
        if image >= image_count:
            raise IndexError(image)
        address: uint64_t = offset
        span: cython.pointer[uint64_t] = bytearray_words(shift_data[image])
        for at in range(0, len(shift_data[image]) // 8, 3):
            if offset - span[at] < span[at + 1]:
                address += span[at + 2]
                break
        table: SymbolTable = tables[image]
        index: cython.Py_ssize_t = table.find(offset)
        output[4 * row] = image
        output[4 * row + 1] = index
        output[4 * row + 2] = offset - table.starts[index] if index else address
        output[4 * row + 3] = address
        if unnamed is None:
            continue
        if index:
            output[4 * row + 1], output[4 * row + 2] = table.wholes[index] or table.whole(index), 0
            continue
        if nameless[image] is None:
            nameless[image] = unnamed(image)
        table = cython.cast(SymbolTable, nameless[image])
        index = table.find(offset)
        output[4 * row + 2] -= offset - table.starts[index] if index else 0
    return Rows(("binary", "symbol", "symbol_offset", "address"), result)


def _merit(name: bytes) -> tuple[int, int]:
    """Fewer leading underscores are better, and then a longer name."""
    return len(name.lstrip(b"_")) - len(name), len(name)

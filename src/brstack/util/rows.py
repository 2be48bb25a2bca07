# cython: boundscheck=False
"""Tables of 64-bit numbers with named columns, and the bulk operations that profiles need.

NumPy could do these, but takes longer to import than most commands take to finish.
"""

from __future__ import annotations

import struct
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import cython
from cython.cimports.brstack.util.bits import bytearray_words, new_bytes, prefetch
from cython.cimports.brstack.util.digits import put_number
from cython.cimports.brstack.util.hashing import scrambled
from cython.cimports.cpython.bytearray import PyByteArray_Resize
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memcpy

ALL_BITS = 2**64 - 1
Columns = tuple[str, ...]
VALUE = ("value",)

# Once a block this large has been freed, glibc reuses the memory of tables and batches, instead of
# giving it back to the kernel and faulting it in again.
new_bytes(cython.NULL, 30 << 20)


@cython.final
@cython.cclass
class Rows:
    """A table of unsigned 64-bit words, stored row by row. No operation changes a table.

    `rows["source", "count"]` is a table of those columns. A table of one column also serves as a
    list of values, of flags or of row numbers.
    """

    columns = cython.declare(tuple[str, ...], visibility="readonly")
    width = cython.declare(cython.Py_ssize_t, visibility="readonly")
    data = cython.declare(bytearray, visibility="readonly")
    # Exporting the buffer stops anyone from resizing it under `cells`.
    words = cython.declare(memoryview, visibility="readonly")
    count: cython.Py_ssize_t
    cells: cython.pointer[uint64_t]

    def __init__(self, columns: Columns, data: bytes | bytearray = b"") -> None:
        self.columns, self.width = columns, len(columns)
        if not columns or len(data) % (8 * self.width):
            raise ValueError(f"{len(data)} bytes are not rows of {self.width} words")
        self.data = data if isinstance(data, bytearray) else bytearray(data)
        self.words = memoryview(self.data).cast("Q")
        self.count = len(data) // (8 * self.width)
        self.cells = bytearray_words(self.data)

    @staticmethod
    def of(words: Iterable[int], columns: Columns = VALUE) -> Rows:
        return Rows(columns, bytearray(array("Q", words)))

    @staticmethod
    def join(*tables: Rows, **new: Rows) -> Rows:
        """The tables side by side. Each keyword names a table of one column."""
        every = [*tables, *[table.named(name) for name, table in new.items()]]
        return _gather([(table, column) for table in every for column in range(table.width)])

    def __reduce__(self) -> tuple[object, ...]:
        return Rows, (self.columns, self.data)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        return struct.iter_unpack(f"={self.width}Q", self.data)

    def __getitem__(self, names: str | Columns) -> Rows:
        wanted = (names,) if isinstance(names, str) else names
        return _gather([(self, self.index(name)) for name in wanted])

    def __add__(self, other: Rows) -> Rows:
        """One table below the other."""
        _require(other.columns == self.columns)
        return Rows(self.columns, self.data + other.data)

    def index(self, name: str) -> int:
        if self.columns.count(name) != 1:
            raise KeyError(f"{name} is not one of the columns {self.columns}")
        return self.columns.index(name)

    def named(self, *columns: str) -> Rows:
        """The same table, with other names for its columns."""
        _require(len(columns) == self.width)
        return Rows(columns, self.data)

    def head(self, count: int | None) -> Rows:
        return self if count is None else Rows(self.columns, self.data[: count * self.width * 8])

    def column(self, name: str) -> list[int]:
        return self.words[self.index(name) :: self.width].tolist()

    def total(self, name: str) -> int:
        column: cython.Py_ssize_t = self.index(name)
        result: uint64_t = 0
        row: cython.Py_ssize_t
        for row in range(self.count):
            result += self.cells[row * self.width + column]
        return result

    def bits(self, shift: cython.uchar, mask: uint64_t) -> Rows:
        """A bit field of every word."""
        result: Rows = _blank(self.columns, self.count)
        cell: cython.Py_ssize_t
        for cell in range(self.count * self.width):
            result.cells[cell] = self.cells[cell] >> shift & mask
        return result

    def between(self, low: uint64_t, high: uint64_t) -> Rows:
        """1 for each word in the closed interval, and 0 for the others."""
        result: Rows = _blank(self.columns, self.count)
        cell: cython.Py_ssize_t
        for cell in range(self.count * self.width):
            result.cells[cell] = low <= self.cells[cell] <= high
        return result

    def equals(self, value: int) -> Rows:
        """1 for each word that is the value, and 0 for the others."""
        return self.between(value, value)

    def masked(self, flags: Rows) -> Rows:
        """The table with zeros in each row whose flag is 0."""
        _require(flags.width == 1 and flags.count == self.count)
        result: Rows = _blank(self.columns, self.count)
        row: cython.Py_ssize_t
        cell: cython.Py_ssize_t
        for row in range(self.count):
            for cell in range(row * self.width, (row + 1) * self.width):
                result.cells[cell] = self.cells[cell] * (flags.cells[row] != 0)
        return result

    def scaled(self, factors: Rows) -> Rows:
        """The table with each row multiplied by its factor."""
        _require(factors.width == 1 and factors.count == self.count)
        result: Rows = _blank(self.columns, self.count)
        row: cython.Py_ssize_t
        cell: cython.Py_ssize_t
        for row in range(self.count):
            for cell in range(row * self.width, (row + 1) * self.width):
                result.cells[cell] = self.cells[cell] * factors.cells[row]
        return result

    def differs(self, other: Rows) -> Rows:
        """1 for each word that is not the other table's, and 0 for the rest."""
        _require(other.width == self.width and other.count == self.count)
        result: Rows = _blank(self.columns, self.count)
        cell: cython.Py_ssize_t
        for cell in range(self.count * self.width):
            result.cells[cell] = self.cells[cell] != other.cells[cell]
        return result

    def where(self, flags: Rows) -> Rows:
        """The rows for which any of the flags is not 0."""
        _require(flags.count == self.count)
        numbers: Rows = _blank(VALUE, self.count + 1)
        kept: cython.Py_ssize_t = 0
        row: cython.Py_ssize_t
        column: cython.Py_ssize_t
        for row in range(self.count):
            wanted: uint64_t = 0
            for column in range(flags.width):
                wanted |= flags.cells[row * flags.width + column]
            numbers.cells[kept] = row
            kept += wanted != 0
        return self if kept == self.count else self.take(numbers.head(kept))

    def take(self, numbers: Rows) -> Rows:
        """The rows with these numbers."""
        _require(numbers.width == 1)
        result: Rows = _blank(self.columns, numbers.count)
        row: cython.Py_ssize_t
        cells: cython.pointer[uint64_t] = self.cells
        width: cython.Py_ssize_t = self.width
        column: cython.Py_ssize_t
        for row in range(numbers.count):
            number: uint64_t = numbers.cells[row]
            if number >= cython.cast(uint64_t, self.count):
                _require(False)
            prefetch(cells + numbers.cells[min(row + 16, numbers.count - 1)] * width)
            for column in range(width):
                result.cells[row * width + column] = cells[number * width + column]
        return result

    def translated(self, values: Rows) -> Rows:
        """The table with each word, but for the last column's, replaced by `values[word]`."""
        _require(values.width == 1)
        result: Rows = Rows(self.columns, bytearray(self.data))
        row: cython.Py_ssize_t
        cell: cython.Py_ssize_t
        for row in range(self.count):
            for cell in range(row * self.width, (row + 1) * self.width - 1):
                if self.cells[cell] >= cython.cast(uint64_t, values.count):
                    _require(False)
                result.cells[cell] = values.cells[self.cells[cell]]
        return result

    def shifted(self, spans: Rows) -> Rows:
        """Each word plus the shift of the first row of a `shift_table` that holds it, or else 0."""
        _require(spans.width == 3)
        result: Rows = _blank(self.columns, self.count)
        cell: cython.Py_ssize_t
        span: cython.Py_ssize_t
        for cell in range(self.count * self.width):
            result.cells[cell] = 0
            for span in range(spans.count):
                if self.cells[cell] - spans.cells[3 * span] < spans.cells[3 * span + 1]:
                    result.cells[cell] = self.cells[cell] + spans.cells[3 * span + 2]
                    break
        return result

    def sorted(self, *names: str, descending: bool = False) -> Rows:
        """A stable sort, with the first column deciding first."""
        order: Rows = _blank(VALUE, self.count)
        row: cython.Py_ssize_t
        for row in range(self.count):
            order.cells[row] = row
        column: cython.Py_ssize_t
        for column in map(self.index, reversed(names)):
            keys: Rows = _blank(VALUE, self.count)
            for row in range(self.count):
                keys.cells[row] = self.cells[order.cells[row] * self.width + column]
            order = _radix_sort(keys, order, ALL_BITS if descending else 0)
        return self.take(order)

    def summing(self, *last: str) -> Rows:
        """Adds up the named columns, which come last, for each value of the other columns."""
        tally = Tally(self.columns, last)
        tally.add(self)
        return tally.rows()

    def totals_by(self, key: str, name: str) -> Counter[int]:
        """A column's total for each value of another."""
        sums = self[key, name].summing(name)
        return Counter(dict(zip(sums.column(key), sums.column(name), strict=True)))

    def distinct(self) -> tuple[Rows, Rows]:
        """The different rows, and each row's number among them."""
        tally = Tally(self.columns, ())
        numbers = tally.add(self)
        return tally.rows(), numbers

    def map(self, function: Callable[..., int]) -> Rows:
        """A function of each row's words, which is called once for each different row."""
        different, numbers = self.distinct()
        return Rows.of([function(*row) for row in different]).take(numbers)

    def format(self, template: bytes) -> bytes:
        """The template for each row in turn, with one `%x`, `%X` or `%d` for each column.

        `%X` gives all 16 digits, in lower case.
        """
        _require(sum(map(template.count, (b"%x", b"%X", b"%d"))) == self.width)
        size: cython.Py_ssize_t = len(template)
        text = bytearray((size + 20 * self.width) * self.count)
        pattern = cython.cast(cython.p_char, template)
        output = cython.cast(cython.p_char, text)
        used: cython.Py_ssize_t = 0
        cell: cython.Py_ssize_t = 0
        for _ in range(self.count):
            at: cython.Py_ssize_t = 0
            while at < size:
                if pattern[at] == ord("%") and pattern[at + 1] in (ord("x"), ord("X"), ord("d")):
                    used += _put_number(output + used, self.cells[cell], pattern[at + 1])
                    cell += 1
                    at += 2
                else:
                    output[used] = pattern[at]
                    used += 1
                    at += 1
        return bytes(memoryview(text)[:used])


@cython.final
@cython.cclass
class Tally:
    """A running sum of tables. The `summed` columns come last, and the others are the key.

    Keys stay in order of first appearance, which keeps the rows of one stretch of a program's
    code together in the cache.
    """

    columns: Columns
    key_width: cython.Py_ssize_t
    width: cython.Py_ssize_t
    count: cython.Py_ssize_t
    store: bytearray
    # An open-addressed table of row numbers plus one, at most half full.
    index: bytearray
    index_bits: cython.int

    def __init__(self, columns: Columns, summed: Columns) -> None:
        self.columns, self.width = columns, len(columns)
        self.key_width = len(columns) - len(summed)
        _require(self.key_width > 0 and columns[self.key_width :] == summed)
        self.count = 0
        self.store = bytearray()
        self.index_bits = 10
        self.index = bytearray(4 << self.index_bits)

    def __len__(self) -> int:
        return self.count

    def rows(self) -> Rows:
        """Hands over the sums, and starts again from nothing."""
        result, self.store = self.store, bytearray()
        del result[self.count * self.width * 8 :]
        self.count = 0
        self.index = bytearray(len(self.index))
        return Rows(self.columns, result)

    def add(self, rows: Rows, count: cython.Py_ssize_t = -1) -> Rows:
        """Adds the rows, or only the first `count`. Returns each one's number in the tally."""
        count = rows.count if count < 0 else count
        _require(rows.columns == self.columns and count <= rows.count)
        numbers: Rows = _blank(VALUE, count)
        done: cython.Py_ssize_t = 0
        while done < count:
            step: cython.Py_ssize_t = min(count - done, 256)
            self.reserve(self.count + step)
            self.add_some(rows.cells + done * self.width, numbers.cells + done, step)
            done += step
        return numbers

    @cython.cfunc
    def add_some(
        self,
        rows: cython.pointer[uint64_t],
        numbers: cython.pointer[uint64_t],
        count: cython.Py_ssize_t,
    ) -> cython.void:
        store: cython.pointer[uint64_t] = bytearray_words(self.store)
        index = cython.cast(cython.pointer[uint32_t], bytearray_words(self.index))
        last: uint64_t = (cython.cast(uint64_t, 1) << self.index_bits) - 1
        width: cython.Py_ssize_t = self.width
        key_width: cython.Py_ssize_t = self.key_width
        row: cython.Py_ssize_t
        column: cython.Py_ssize_t
        for row in range(count):
            numbers[row] = _hash(rows + row * width, key_width) >> (64 - self.index_bits)
            prefetch(index + numbers[row])
        for row in range(count):
            prefetch(store + (index[numbers[row]] * width - width))
        for row in range(count):
            new: cython.pointer[uint64_t] = rows + row * width
            slot: uint64_t = numbers[row]
            while index[slot]:
                old: cython.pointer[uint64_t] = store + (index[slot] - 1) * width
                difference: uint64_t = 0
                for column in range(key_width):
                    difference |= old[column] ^ new[column]
                if not difference:
                    for column in range(key_width, width):
                        old[column] += new[column]
                    break
                slot = (slot + 1) & last
            else:
                memcpy(store + self.count * width, new, width * 8)
                self.count += 1
                index[slot] = self.count
            numbers[row] = index[slot] - 1

    @cython.cfunc
    def reserve(self, count: cython.Py_ssize_t) -> cython.void:
        if count * self.width * 8 > len(self.store):
            self.store += bytes(self.width * 8 * 1024)
        if 2 * count <= cython.cast(cython.Py_ssize_t, 1) << self.index_bits:
            return
        self.index_bits += 2
        last: uint64_t = (cython.cast(uint64_t, 1) << self.index_bits) - 1
        self.index = bytearray(4 * (last + 1))
        index = cython.cast(cython.pointer[uint32_t], bytearray_words(self.index))
        store: cython.pointer[uint64_t] = bytearray_words(self.store)
        row: cython.Py_ssize_t
        for row in range(self.count):
            slot: uint64_t = _hash(store + row * self.width, self.key_width)
            slot >>= 64 - self.index_bits
            while index[slot]:
                slot = (slot + 1) & last
            index[slot] = row + 1


def shift_table(spans: Iterable[tuple[int, int, int]]) -> Rows:
    """Says to add `shift`, which may be negative, to the `size` numbers from `start` on."""
    return Rows.of([word & ALL_BITS for span in spans for word in span], ("start", "size", "shift"))


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _hash(key: cython.pointer[uint64_t], width: cython.Py_ssize_t) -> uint64_t:
    result: uint64_t = 0
    column: cython.Py_ssize_t
    for column in range(width):
        result = scrambled((result << 23 | result >> 41) ^ key[column])
    return result


@cython.cfunc
@cython.inline
def _require(condition: cython.bint) -> cython.int:
    if not condition:
        raise ValueError("the tables' shapes do not fit the operation")
    return 0


@cython.cfunc
def _blank(columns: Columns, count: cython.Py_ssize_t) -> Rows:
    """The caller fills every cell."""
    data = bytearray()
    PyByteArray_Resize(data, 8 * len(columns) * count)
    return Rows(columns, data)


@cython.cfunc
def _gather(columns: list[tuple[Rows, int]]) -> Rows:
    names = [part.columns[at] for part, at in columns]
    result: Rows = _blank(tuple(names), len(columns[0][0]))
    table: Rows
    column: cython.Py_ssize_t
    place: cython.Py_ssize_t
    first: cython.Py_ssize_t
    row: cython.Py_ssize_t
    # A block at a time, so that each row is fetched from memory once.
    for first in range(0, result.count, 1024):
        for place, (table, column) in enumerate(columns):
            _require(0 <= column < table.width and table.count == result.count)
            for row in range(first, min(first + 1024, result.count)):
                result.cells[row * result.width + place] = table.cells[row * table.width + column]
    return result


@cython.cfunc
def _radix_sort(keys: Rows, values: Rows, flip: uint64_t) -> Rows:
    """The values in the order of their keys. Overwrites both tables."""
    next_keys: Rows = _blank(VALUE, keys.count)
    next_values: Rows = _blank(VALUE, keys.count)
    varying: uint64_t = 0
    row: cython.Py_ssize_t
    shift: cython.int
    digit: cython.int
    for row in range(keys.count):
        keys.cells[row] ^= flip
        varying |= keys.cells[row] ^ keys.cells[0]
    for shift in range(0, 64, 11):
        if not varying >> shift & 2047:
            continue
        places: Rows = Rows(VALUE, bytearray(8 * 2049))
        for row in range(keys.count):
            places.cells[(keys.cells[row] >> shift & 2047) + 1] += 1
        for digit in range(2048):
            places.cells[digit + 1] += places.cells[digit]
        for row in range(keys.count):
            digit = keys.cells[row] >> shift & 2047
            next_keys.cells[places.cells[digit]] = keys.cells[row]
            next_values.cells[places.cells[digit]] = values.cells[row]
            places.cells[digit] += 1
        keys, next_keys = next_keys, keys
        values, next_values = next_values, values
    return values


@cython.cfunc
@cython.exceptval(check=False)
def _put_number(output: cython.p_char, value: uint64_t, letter: cython.char) -> cython.int:
    if letter == ord("d"):
        return put_number(output, value, 10, 0, 0)
    return put_number(output, value, 16, 16 if letter == ord("X") else 0, ord("0"))

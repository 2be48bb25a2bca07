# cython: boundscheck=False
"""Collects the address ranges of DWARF entries from libdw. A large program has millions."""

import cython
from cython.cimports.brstack.symbols.next_range import NextRange
from cython.cimports.brstack.util.bits import bytearray_words
from cython.cimports.libc.stdint import uint64_t

from brstack.util.rows import Rows

_COLUMNS = ("start", "end", "number")


@cython.final
@cython.cclass
class DieRanges:
    """`function` is the address of libdw's `dwarf_ranges`. Ranges below `lowest` are left out."""

    _next: NextRange
    _lowest: uint64_t
    _data: bytearray

    def __init__(self, function: cython.size_t, lowest: uint64_t) -> None:
        self._next, self._lowest, self._data = cython.cast(NextRange, function), lowest, bytearray()

    def add(self, die: cython.size_t, number: uint64_t) -> bool:
        """Takes the address of a `Dwarf_Die`, and says whether all its ranges could be read."""
        base: uint64_t = 0
        start: uint64_t = 0
        end: uint64_t = 0
        at: cython.Py_ssize_t = 0
        while True:
            at = self._next(
                die, at, cython.address(base), cython.address(start), cython.address(end)
            )
            if at <= 0:
                return at == 0
            if self._lowest <= start < end:
                used: cython.Py_ssize_t = len(self._data) // 8
                self._data += bytes(24)
                row: cython.pointer[uint64_t] = bytearray_words(self._data) + used
                row[0], row[1], row[2] = start, end, number

    def disjoint(self) -> Rows:
        """In order. Where ranges overlap, as copies of an inline function do, the first holds."""
        rows = Rows(_COLUMNS, self._data).sorted("start")
        cells: cython.pointer[uint64_t] = bytearray_words(rows.data)
        kept: cython.Py_ssize_t = 0
        reach: uint64_t = 0
        at: cython.Py_ssize_t
        for at in range(0, 3 * len(rows), 3):
            if cells[at + 1] > reach:
                cells[kept], reach = max(cells[at], reach), cells[at + 1]
                cells[kept + 1], cells[kept + 2] = reach, cells[at + 2]
                kept += 3
        return rows.head(kept // 3)

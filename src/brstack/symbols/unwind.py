# cython: boundscheck=False
"""Where a stripped binary's functions begin, from the index of its unwind tables."""

import sys
from array import array

import cython
from cython.cimports.brstack.symbols.symbol import Symbol
from cython.cimports.brstack.util.bits import bytearray_words, bytes_start
from cython.cimports.libc.stdint import int32_t, uint64_t

from brstack.symbols.elf import SHF_EXECINSTR, Elf
from brstack.symbols.image import NO_SYMBOLS
from brstack.symbols.table import SYMBOL_COLUMNS, SymbolTable
from brstack.util.rows import ALL_BITS, Rows, shift_table

# Version 1, then the encodings that every linker uses: the rows are pairs of signed 32-bit offsets.
_USUAL_HEADER = b"\x01\x1b\x03\x3b"
_HEADER_SIZE = 12


def unnamed_functions(elf: Elf | None) -> SymbolTable:
    """By offset. Each runs up to the next, or to the end of its section."""
    index = elf.section(".eh_frame_hdr") if elf else None
    table = elf.contents(index) if elf and index else b""
    if not elf or not index or not table.startswith(_USUAL_HEADER):
        return NO_SYMBOLS
    rows = table[_HEADER_SIZE : len(table) - (len(table) - _HEADER_SIZE) % 8]
    if elf.order != ("<" if sys.byteorder == "little" else ">"):
        (halves := array("I", rows)).byteswap()
        rows = halves.tobytes()
    bounds = set()
    for section in elf.sections:
        if section.flags & SHF_EXECINSTR:
            bounds |= {section.address, (section.address + section.size) & ALL_BITS}
    segments = [segment for segment in elf.segments if segment.executable]
    shifts = shift_table((s.address, s.file_size + 1, s.offset - s.address) for s in segments)
    starts = _starts(rows, index.address, Rows.of(sorted(bounds)), shifts)
    return SymbolTable(Rows(SYMBOL_COLUMNS, starts), lambda _: b"")


@cython.cfunc
def _starts(index: bytes, base: uint64_t, bounds: Rows, shifts: Rows) -> bytearray:
    """Merges the sections' bounds with the index, which is in order already."""
    count: cython.Py_ssize_t = len(index) // 8
    bound_count: cython.Py_ssize_t = len(bounds)
    span_words: cython.Py_ssize_t = 3 * len(shifts)
    result = bytearray(cython.sizeof(Symbol) * (count + bound_count))
    output = cython.cast(cython.pointer[Symbol], bytearray_words(result))
    pairs = cython.cast(cython.pointer[int32_t], bytes_start(index))
    edges: cython.pointer[uint64_t] = bytearray_words(bounds.data)
    spans: cython.pointer[uint64_t] = bytearray_words(shifts.data)
    row: cython.Py_ssize_t = 0
    bound: cython.Py_ssize_t = 0
    kept: cython.Py_ssize_t = 0
    at: cython.Py_ssize_t
    while row < count or bound < bound_count:
        address: uint64_t = base + pairs[2 * row] if row < count else edges[bound]
        if bound < bound_count and edges[bound] <= address:
            address, bound = edges[bound], bound + 1
        else:
            row += 1
        for at in range(0, span_words, 3):
            if address - spans[at] < spans[at + 1]:
                output[kept].start = address + spans[at + 2]
                kept += 1
                break
    del result[cython.sizeof(Symbol) * kept :]
    return result

# cython: boundscheck=False
"""Turns an ELF symbol table, or the kernel's kallsyms, into the rows of a `SymbolTable`."""

import cython
from cython.cimports.brstack.symbols.symbol import Symbol
from cython.cimports.brstack.util.bits import bytearray_words
from cython.cimports.libc.stdint import uint64_t

from brstack.symbols.table import SYMBOL_COLUMNS, WEAK
from brstack.util.rows import Rows

# What a section's symbols may be.
NOTHING = 0
TYPED = 1
LABELS_TOO = 2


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
    result = bytearray(cython.sizeof(Symbol) * len(table))
    output = cython.cast(cython.pointer[Symbol], bytearray_words(result))
    cells: cython.pointer[uint64_t] = bytearray_words(table.data)
    rules: cython.pointer[uint64_t] = bytearray_words(sections.data)
    text = cython.cast(cython.p_char, strings)
    text_size: uint64_t = len(strings)
    section_count: uint64_t = min(len(sections), 0xFF00)
    skip_marks: cython.bint = marked
    clear_odd: cython.bint = thumb
    kept: cython.Py_ssize_t = 0
    file: uint64_t = 0
    row: cython.Py_ssize_t
    for row in range(len(table)):
        word: uint64_t = cells[3 * row]
        name: uint64_t = word << 32 >> 32
        kind: uint64_t = word >> 32 & 15
        section: uint64_t = word >> 48
        file += kind == 4  # STT_FILE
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
        output[kept].start = address + rules[2 * section + 1]
        output[kept].size = cells[3 * row + 2]
        output[kept].name = source << 32 | name
        binding: uint64_t = word >> 36 & 15
        output[kept].rank = (0 if binding else file << 32) | source << 4 | binding
        output[kept].rank |= (kind == 10) << 8
        kept += 1
    del result[cython.sizeof(Symbol) * kept :]
    return Rows(SYMBOL_COLUMNS, result)


def scan_kallsyms(text: bytes, module: bytes) -> Rows:
    """Picks the code and data of a module such as `[ext4]`, or with no module the kernel's own.

    A name is its place in the text. Addresses of 0, which hide the real ones, are left out.
    """
    lines: cython.Py_ssize_t = text.count(b"\n") + 1
    result = bytearray(cython.sizeof(Symbol) * lines)
    output = cython.cast(cython.pointer[Symbol], bytearray_words(result))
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
                output[kept].start = address
                output[kept].name = name
                output[kept].rank = WEAK if kind == ord("W") else kind < ord("a")
                kept += 1
        while at < size and letters[at] != ord("\n"):
            at += 1
        at += 1
    del result[cython.sizeof(Symbol) * kept :]
    return Rows(SYMBOL_COLUMNS, result)

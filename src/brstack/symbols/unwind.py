"""Where a stripped binary's functions begin, from the index of its unwind tables."""

import sys
from array import array

from brstack.symbols.elf import SHF_EXECINSTR, Elf
from brstack.symbols.image import NO_SYMBOLS
from brstack.symbols.table import SymbolTable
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
    rows = table[_HEADER_SIZE:]
    halves = array("I", rows[: len(rows) // 8 * 8])
    if elf.order != ("<" if sys.byteorder == "little" else ">"):
        halves.byteswap()
    offsets = Rows(("start",), halves.tobytes()).bits(32 * (sys.byteorder == "big"), 0xFFFFFFFF)
    signs = (0, 1 << 31, index.address), (1 << 31, 1 << 31, index.address - (1 << 32))
    addresses = offsets.shifted(shift_table(signs)).named("start")
    bounds = []
    for section in elf.sections:
        if section.flags & SHF_EXECINSTR:
            bounds += [section.address, (section.address + section.size) & ALL_BITS]
    segments = [segment for segment in elf.segments if segment.executable]
    shifts = shift_table((s.address, s.file_size + 1, s.offset - s.address) for s in segments)
    starts = (addresses + Rows.of(bounds, ("start",))).shifted(shifts)
    starts = starts.where(starts)
    blanks = Rows(("size", "name", "rank"), bytes(24 * len(starts)))
    return SymbolTable(Rows.join(starts, blanks), lambda _: b"")

"""Where a stripped binary's functions begin, from the index of its unwind tables."""

import struct

from brstack.symbols.elf import SHF_EXECINSTR, Elf

# Version 1, then the encodings that every linker uses: the rows are pairs of signed 32-bit offsets.
_USUAL_HEADER = b"\x01\x1b\x03\x3b"
_HEADER_SIZE = 12


def function_bounds(elf: Elf) -> list[int]:
    """ELF addresses in order. The code between two neighbours is one function and its padding."""
    index = elf.section(".eh_frame_hdr")
    table = elf.contents(index) if index else b""
    if not index or not table.startswith(_USUAL_HEADER):
        return []
    rows = table[_HEADER_SIZE:]
    offsets = struct.iter_unpack(f"{elf.order}i4x", rows[: len(rows) - len(rows) % 8])
    bounds = {index.address + offset for (offset,) in offsets}
    for section in elf.sections:
        if section.flags & SHF_EXECINSTR:
            bounds |= {section.address, section.address + section.size}
    return sorted(bounds)

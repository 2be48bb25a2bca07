"""An ELF image's symbols and PLT stubs, as a table by file offset."""

import struct
import sys
from collections.abc import Callable, Iterator, Sequence

from brstack.arch.processors import EM_AARCH64, EM_ARM, EM_PPC64, EM_RISCV
from brstack.symbols import elf as abi
from brstack.symbols.elf import Elf, Section, Segment
from brstack.symbols.plt import Stubs
from brstack.symbols.table import (
    GLOBAL,
    LABELS_TOO,
    NOTHING,
    SOURCE,
    SYMBOL_COLUMNS,
    TYPED,
    SymbolTable,
    scan_elf_symbols,
)
from brstack.util.rows import ALL_BITS, Rows

# The upper half of a name says which table it is in.
_STUBS = 2
# An Elf64_Sym. Its first word holds the name, the type, the visibility and the section.
_ELF_SYMBOL = ("info", "address", "size")


def offset_shift(segments: Sequence[Segment], section: Section) -> int | None:
    """What turns the section's addresses into file offsets."""
    for segment in segments:
        if 0 <= section.address - segment.address < segment.memory_size:
            return segment.offset - segment.address
    return None


def read_symbols(
    names: Elf,
    code: Elf | None,
    shift_of: Callable[[Section], int | None],
    format_name: Callable[[bytes], bytes],
) -> SymbolTable:
    """`names` may be a debug file. Stubs come from `code`, the binary itself."""
    rules = []
    for section in names.sections:
        shift = shift_of(section) if section.flags & abi.SHF_ALLOC else None
        allowed = LABELS_TOO if "text" in section.name or "data" in section.name else TYPED
        rules += [NOTHING, 0] if shift is None else [allowed, shift & ALL_BITS]
    marked = names.machine in (EM_ARM, EM_AARCH64, EM_RISCV)
    thumb = names.machine == EM_ARM
    rows = Rows(SYMBOL_COLUMNS)
    strings = []
    for source, kind in enumerate((abi.SHT_SYMTAB, abi.SHT_DYNSYM)):
        symbols, text = _symbols_and_strings(names, kind)
        rows += scan_elf_symbols(
            symbols, text, Rows.of(rules, ("allowed", "shift")), source, marked, thumb
        )
        strings.append(text)

    stubs = Stubs(code, format_name) if code else None
    if stubs:
        rank = _STUBS * SOURCE + GLOBAL
        for first, offsets, _, _ in stubs.groups:
            words = [offsets.step] * (4 * len(offsets))
            words[0::4] = offsets
            words[2::4] = range((_STUBS << 32) + first, (_STUBS << 32) + first + len(offsets))
            words[3::4] = [rank] * len(offsets)
            rows += Rows.of(words, SYMBOL_COLUMNS)

    def name_of(name: int) -> bytes:
        source, at = divmod(name, 1 << 32)
        if stubs and source == _STUBS:
            return stubs.name(at, table)
        return format_name(abi.string_at(strings[source], at))

    table = SymbolTable(rows, name_of)
    return table


def symbol_address(elf: Elf, name: bytes) -> int | None:
    symbols, strings = _symbols_and_strings(elf, abi.SHT_SYMTAB)
    # Linkers store a name as the tail of a longer one, so every occurrence is a candidate.
    places = set()
    at = -1
    while (at := strings.find(name + b"\0", at + 1)) >= 0:
        places.add(at)
    return next((address for word, address, _ in symbols if word & 0xFFFFFFFF in places), None)


def _symbols_and_strings(elf: Elf, kind: int) -> tuple[Rows, bytes]:
    """A symbol table in the form that `scan_elf_symbols` takes."""
    section = next((section for section in elf.sections if section.kind == kind), None)
    if section is None or section.link >= len(elf.sections):
        return Rows(_ELF_SYMBOL), b""
    strings = elf.contents(elf.sections[section.link])
    if elf.is_64_bit and elf.order == "<" and sys.byteorder == "little":
        table = elf.contents(section)
        return Rows(_ELF_SYMBOL, table[: len(table) - len(table) % 24]), strings
    if elf.is_64_bit:
        fields = elf.rows("IBBHQQ", section.offset, section.size // 24)
        fields = _past_descriptors(elf, fields) if elf.machine == EM_PPC64 else fields
    else:
        narrow = elf.rows("IIIBBH", section.offset, section.size // 16)
        fields = ((name, *rest, value, size) for name, value, size, *rest in narrow)
    packed = b"".join(
        struct.pack("=3Q", name | info << 32 | other << 40 | index << 48, value, size)
        for name, info, other, index, value, size in fields
    )
    return Rows(_ELF_SYMBOL, packed), strings


def _past_descriptors(elf: Elf, symbols: Iterator[tuple[int, ...]]) -> Iterator[tuple[int, ...]]:
    """On big-endian POWER, a function's symbol names a descriptor that holds its address."""
    opd, text = elf.section(".opd"), elf.section(".text")
    descriptors = elf.contents(opd) if opd else b""
    text_index = elf.sections.index(text) if text else 0
    for name, info, other, index, value, size in symbols:
        if opd and 0 <= (at := value - opd.address) < len(descriptors):
            index, value = text_index, int.from_bytes(descriptors[at : at + 8], "big")
        yield name, info, other, index, value, size

"""The names in all of an ELF image's tables, and its PLT stubs, as one table by file offset."""

import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from brstack.arch.processors import EM_AARCH64, EM_ARM, EM_PPC64, EM_RISCV
from brstack.model.errors import FormatError, warn
from brstack.symbols import elf as abi
from brstack.symbols.elf import Elf, Section, Segment
from brstack.symbols.go_symbols import GoFunctions, go_table
from brstack.symbols.plt import Stubs
from brstack.symbols.scan import LABELS_TOO, NOTHING, TYPED, scan_elf_symbols
from brstack.symbols.table import (
    GLOBAL,
    INDIRECT_BIT,
    SOURCE,
    SYMBOL_COLUMNS,
    SymbolTable,
)
from brstack.util.rows import ALL_BITS, Rows

# The upper half of a name says which table it is in.
_STUBS, _GO = 3, 4
_LARGEST_MINI_DEBUG_INFO = 256 << 20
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
    has_all = any(section.kind == abi.SHT_SYMTAB for section in names.sections)
    mini = None if has_all else _mini_debug_info(names)
    rows = Rows(SYMBOL_COLUMNS)
    strings = []
    tables = (names, abi.SHT_SYMTAB), (names, abi.SHT_DYNSYM), (mini, abi.SHT_SYMTAB)
    for source, (elf, kind) in enumerate(tables):
        symbols, text = _symbols_and_strings(elf, kind) if elf else (None, b"")
        if elf and symbols:
            marked, thumb = elf.machine in (EM_ARM, EM_AARCH64, EM_RISCV), elf.machine == EM_ARM
            rows += scan_elf_symbols(symbols, text, _rules(elf, shift_of), source, marked, thumb)
        strings.append(text)

    go = None if has_all or not code else _go_functions(code)
    if go and code:
        rows += go.rows(code.segments, _GO)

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
        return format_name(go.name(at)) if go else b""

    def resolvers() -> Rows:
        return rows.where(rows["rank"].bits(INDIRECT_BIT, 1))

    @cache
    def implemented() -> dict[int, list[int]]:
        from brstack.symbols.indirect import implementations

        found: dict[int, list[int]] = {}
        for offset, name in implementations(code, resolvers()) if code else ():
            found.setdefault(offset, []).append(name)
        return found

    table = SymbolTable(rows, name_of, strings, format_name, implemented)
    if code and not has_all and (indirect := resolvers()):
        from brstack.symbols.indirect import implementation_symbols

        rows += implementation_symbols(code, indirect, table)
        table = SymbolTable(rows, name_of, strings, format_name, implemented)
    return table


def _rules(elf: Elf, shift_of: Callable[[Section], int | None]) -> Rows:
    """What each section's symbols may be, and what turns their addresses into offsets."""
    rules = []
    for section in elf.sections:
        shift = shift_of(section) if section.flags & abi.SHF_ALLOC else None
        allowed = LABELS_TOO if "text" in section.name or "data" in section.name else TYPED
        rules += [NOTHING, 0] if shift is None else [allowed, shift & ALL_BITS]
    return Rows.of(rules, ("allowed", "shift"))


def _mini_debug_info(elf: Elf) -> Elf | None:
    """Fedora's and Android's stripped binaries hold their other symbols as a compressed ELF."""
    section = elf.section(".gnu_debugdata")
    if section is None:
        return None
    import lzma

    try:
        unpacker = lzma.LZMADecompressor(memlimit=_LARGEST_MINI_DEBUG_INFO)
        contents = unpacker.decompress(elf.contents(section), _LARGEST_MINI_DEBUG_INFO)
        if unpacker.eof:
            return Elf(contents)
    except (lzma.LZMAError, FormatError):
        pass
    warn(f"no names from the MiniDebugInfo of {elf.name!r}: it is damaged")
    return None


def _go_functions(elf: Elf) -> GoFunctions | None:
    try:
        return GoFunctions(elf, table) if (table := go_table(elf)) else None
    except ValueError as error:
        warn(f"no names from Go's table in {elf.name!r}: {error}")
        return None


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
        table = bytearray(elf.contents(section))
        del table[len(table) - len(table) % 24 :]
        return Rows(_ELF_SYMBOL, table), strings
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

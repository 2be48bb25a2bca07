"""Names for the stubs through which an image calls other images."""

import struct
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from brstack.arch.processors import EM_386, EM_AARCH64, EM_ARM, EM_RISCV, EM_X86_64
from brstack.symbols import elf as abi
from brstack.symbols.elf import Elf, Section
from brstack.symbols.table import SymbolTable

PLT_SECTIONS = (".plt", ".plt.sec", ".plt.got", ".iplt")
# The sizes of the table's header and of a stub. On x86 the section gives them.
_SIZES = {EM_ARM: (20, 12), EM_AARCH64: (32, 16), EM_RISCV: (32, 16)}
_X86 = (EM_X86_64, EM_386)
_JUMP_THROUGH_SLOT = b"\xff\x25"
# Relocations are searched this many bytes at a time.
_BLOCK = 24 << 9


class Group(NamedTuple):
    """Stubs of one size, by file offset. `first` is the number of the first."""

    first: int
    offsets: range
    section: Section
    is_header: bool


class Stubs:
    """An image's stubs, numbered in order. A stub is named only when it is asked for.

    On x86-64 a stub is named after the slot that it jumps through, which holds for every linker's
    layout. Elsewhere the stubs follow the order of their relocations.
    """

    def __init__(self, elf: Elf, format_name: Callable[[bytes], bytes]) -> None:
        self._elf = elf
        self._format_name = format_name
        self._contents: dict[Section, bytes] = {}
        self._block = lru_cache(256)(partial(elf.read, size=_BLOCK))
        self._jumps = elf.section(".rela.plt") or elf.section(".rel.plt")
        self._jump_count = self._jumps.size // max(self._jumps.entry_size, 1) if self._jumps else 0
        self._is_resolving = False
        self.groups: list[Group] = []
        if elf.machine in _X86 or elf.machine in _SIZES:
            for section in filter(None, map(elf.section, PLT_SECTIONS)):
                if section.kind != abi.SHT_NOBITS and section.offset + section.size <= elf.size:
                    self._add_section(section)

    def _add_section(self, section: Section) -> None:
        size = 8 if (section.entry_size or section.alignment) == 8 else 16
        header, size = _SIZES.get(self._elf.machine, (size, size))
        if section.name == ".plt" and self._elf.section(".plt.sec"):
            # Calls go to the second table. The first only serves lazy binding.
            header = section.size
        elif section.name != ".plt" or section.size == size * self._jump_count:
            header = 0
        body = section.offset + header
        for offsets, is_header in (
            (range(section.offset, body, header or 1), True),
            (range(body, section.offset + section.size, size), False),
        ):
            if offsets:
                first = sum(len(group.offsets) for group in self.groups)
                self.groups.append(Group(first, offsets, section, is_header))

    def name(self, number: int, table: SymbolTable) -> bytes:
        first, offsets, section, is_header = next(
            group for group in reversed(self.groups) if group.first <= number
        )
        if is_header:
            return b".plt"
        offset = offsets[number - first]
        relocation = None
        if self._elf.machine == EM_X86_64:
            relocation = self._by_slot(
                section, offset - section.offset, offsets.step, number - first
            )
        elif section.name in (".plt", ".plt.sec") and self._jumps:
            relocation = self._jumps, (number - first) * self._jumps.entry_size
        target = self._target(*relocation, table) if relocation else b""
        return (target or b"offset_%#x" % offset) + b"@plt"

    def _by_slot(
        self, section: Section, at: int, size: int, number: int
    ) -> tuple[Section, int] | None:
        code = self._read(section)[at : at + size]
        jump = code.find(_JUMP_THROUGH_SLOT)
        if not 0 <= jump <= len(code) - 6:
            return None
        slot = section.address + at + jump + 6 + struct.unpack_from("<i", code, jump + 2)[0]
        wanted = struct.pack("<Q", slot % 2**64)
        # Most stubs are in the order of their relocations.
        if self._jumps and self._read(self._jumps).startswith(wanted, 24 * number):
            return self._jumps, 24 * number
        for relocations in filter(None, (self._jumps, self._elf.section(".rela.dyn"))):
            # Those with a symbol come last, after what may be megabytes of others.
            for start in reversed(range(0, min(relocations.size, self._elf.size), _BLOCK)):
                rows = self._block(relocations.offset + start)[: relocations.size - start]
                found = len(rows)
                while (found := rows.rfind(wanted, 0, found + 7)) >= 0:
                    if found % 24 == 0:
                        return relocations, start + found
        return None

    def _target(self, relocations: Section, at: int, table: SymbolTable) -> bytes:
        elf = self._elf
        word = "Q" if elf.is_64_bit else "I"
        size = min(relocations.entry_size, relocations.size - at, 24)
        row = self._block(relocations.offset + at - at % _BLOCK)[at % _BLOCK :][: max(size, 0)]
        _, info, addend = struct.unpack_from(elf.order + 3 * word, row.ljust(24, b"\0"))
        symbol = info >> (32 if elf.is_64_bit else 8)
        if not symbol:
            # In a damaged file, finding the function can lead back to its stub.
            if self._is_resolving:
                return b""
            self._is_resolving = True
            resolver = self._resolver(addend, table)
            self._is_resolving = False
            return resolver
        try:
            symbols = elf.sections[relocations.link]
            strings = elf.sections[symbols.link]
            at = symbol * symbols.entry_size
            (name,) = struct.unpack_from(elf.order + "I", self._read(symbols), at)
        except (IndexError, OverflowError, struct.error):
            return b""
        return self._format_name(abi.string_at(self._read(strings), name))

    def _resolver(self, address: int, table: SymbolTable) -> bytes:
        """The name of an indirect function, whose relocation gives its address."""
        for segment in self._elf.segments:
            if 0 <= address - segment.address < segment.file_size:
                offset = address - segment.address + segment.offset
                if any(offset in group.offsets for group in self.groups):
                    break
                place = table.find(offset)
                return table.name(place) if place and table.start(place) == offset else b""
        return b""

    def _read(self, section: Section) -> bytes:
        if section not in self._contents:
            self._contents[section] = self._elf.contents(section)
        return self._contents[section]

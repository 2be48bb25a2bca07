"""Opens one file's DWARF in libdw, with only the sections that source lines need."""

import ctypes
import re
import struct
import sys
from functools import cached_property

from brstack.model.errors import FormatError
from brstack.symbols.elf import SHT_NOBITS, Elf, open_regular
from brstack.symbols.libdw import last_error, library
from brstack.symbols.unpacked import SHF_COMPRESSED, unpacked_sections

_SectionHeader = ctypes.c_uint32 * 16
_ELF_C_READ_MMAP_PRIVATE, _ELF_C_FDDONE, _DWARF_C_READ = 11, 6, 0
_WIDE_DISCRIMINATOR = rb"\0(?:\x05\x04[\x80-\xff]{3}[\x08-\x7f]|\x06\x04[\x80-\xff]{4}[\x01-\x0f])"
_USED_SECTIONS = frozenset(
    f".{z}debug_{name}"
    for z in ("", "z")
    for name in "abbrev addr info line line_str ranges rnglists str str_offsets".split()  # noqa: SIM905
)


class Dwarf:
    """One file's DWARF, open in libdw. Raises OSError or FormatError."""

    def __init__(self, elf: Elf, sections: frozenset[str] = _USED_SECTIONS) -> None:
        self.handle = self._elf = None
        self._libdw = libdw = library()
        self._headers = elf
        with open_regular(elf.name) as file:
            self._elf = libdw.elf_begin(file.fileno(), _ELF_C_READ_MMAP_PRIVATE, None)
            self._hide_unused_sections(elf, sections)
            self._unpacked = unpacked_sections(elf, sections)
            for number, contents in self._unpacked.items():
                self._replace_section(number, contents)
            self.handle = libdw.dwarf_begin_elf(self._elf, _DWARF_C_READ, None)
            libdw.elf_cntl(self._elf, _ELF_C_FDDONE)
        if not self.handle:
            raise FormatError(last_error())

    def __del__(self) -> None:
        if self._elf:
            self._libdw.dwarf_end(self.handle)
            self._libdw.elf_end(self._elf)

    def move_discarded_lines(self, offset: int) -> None:
        """Call this before libdw reads the line table at that offset.

        A linker puts the rows of code that it discards at address 0, and libdw would mix them with
        those of a PIE's first pages. So this moves them far away, in our copy of the section.

        It also clears discriminators of over 24 bits, such as Clang's pseudo-probes, for which
        libdw would refuse the whole table.
        """
        order, size = self._headers.order, 8 if self._headers.is_64_bit else 4
        table = self._lines[offset:]
        if len(table) < 4:
            return
        table = table[: 4 + struct.unpack_from(order + "I", table)[0]]
        set_address = re.escape(bytes([0, 1 + size, 2]) + bytes(size))
        for found in re.finditer(set_address, table):
            table[found.end() - (1 if order == "<" else size)] = 0xF0
        for found in re.finditer(_WIDE_DISCRIMINATOR, table):
            table[found.start() + 3 : found.end()] = b"\x80" * (len(found[0]) - 4) + b"\0"

    @cached_property
    def _lines(self) -> memoryview:
        for number, section in enumerate(self._headers.sections):
            if section.name in (".debug_line", ".zdebug_line"):
                data = self._libdw.elf_getdata(self._libdw.elf_getscn(self._elf, number), None)
                if data and data[0].start:
                    contents = (ctypes.c_char * data[0].size).from_address(data[0].start)
                    return memoryview(contents).cast("B")
        return memoryview(b"")

    def _replace_section(self, number: int, contents: memoryview) -> None:
        """libdw still has the original file, beside which it looks for split DWARF."""
        libdw, header = self._libdw, _SectionHeader()
        section = libdw.elf_getscn(self._elf, number)
        if not libdw.gelf_getshdr(section, header):
            return
        header[2 if sys.byteorder == "little" else 3] &= ~SHF_COMPRESSED
        libdw.gelf_update_shdr(section, header)
        # Which of the two it reads depends on its version.
        libdw.elf_rawdata.restype = libdw.elf_getdata.restype
        for get in libdw.elf_getdata, libdw.elf_rawdata:
            if data := get(ctypes.c_void_p(section), None):
                data[0].start = ctypes.addressof(ctypes.c_char.from_buffer(contents))
                data[0].size = len(contents)

    def _hide_unused_sections(self, elf: Elf, used: frozenset[str]) -> None:
        """libdw would decompress them all, and open whatever path `.gnu_debugaltlink` gives."""
        header = _SectionHeader()
        for number, section in enumerate(elf.sections):
            if "debug" in section.name and section.name not in used:
                handle = self._libdw.elf_getscn(self._elf, number)
                if self._libdw.gelf_getshdr(handle, header):
                    header[1] = SHT_NOBITS
                    self._libdw.gelf_update_shdr(handle, header)

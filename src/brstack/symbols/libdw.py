"""elfutils' libdw, which reads DWARF: its types, and the functions that brstack calls.

It is loaded when it is first wanted, so building brstack takes none of its files.
"""

import ctypes
import os
import re
import struct
from ctypes import c_char_p, c_int, c_size_t, c_ssize_t, c_uint64, c_void_p
from functools import cache, cached_property
from pathlib import Path

from brstack.model.errors import FormatError, UnsupportedError
from brstack.symbols.elf import SHT_NOBITS, Elf, open_regular


class Die(ctypes.Array[c_uint64]):
    """One entry of the debug information. Its first word is its place in memory."""

    _type_, _length_ = c_uint64, 4


class _SectionData(ctypes.Structure):
    _fields_ = ("start", c_void_p), ("kind", c_int), ("version", c_int), ("size", c_size_t)


Attribute = c_uint64 * 3
Visitor = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)

_SectionHeader = ctypes.c_uint32 * 16
_EV_CURRENT, _ELF_C_READ_MMAP_PRIVATE, _ELF_C_FDDONE, _DWARF_C_READ = 1, 11, 6, 0
_USED_SECTIONS = frozenset(
    f".{z}debug_{name}"
    for z in ("", "z")
    for name in "abbrev addr info line line_str ranges rnglists str str_offsets".split()  # noqa: SIM905
)

_P = c_void_p
# Each function's result, and then its parameters.
_PROTOTYPES: dict[str, tuple[type | None, ...]] = {
    "elf_version": (c_int, c_int),
    "elf_begin": (_P, c_int, c_int, _P),
    "elf_cntl": (c_int, _P, c_int),
    "elf_end": (c_int, _P),
    "elf_getscn": (_P, _P, c_size_t),
    "elf_getdata": (ctypes.POINTER(_SectionData), _P, _P),
    "gelf_getshdr": (_P, _P, _P),
    "gelf_update_shdr": (c_int, _P, _P),
    "dwfl_version": (c_char_p, _P),
    "dwarf_errmsg": (c_char_p, c_int),
    "dwarf_begin_elf": (_P, _P, c_int, _P),
    "dwarf_end": (c_int, _P),
    "dwarf_setalt": (None, _P, _P),
    "dwarf_get_units": (c_int, _P, _P, _P, _P, _P, _P, _P),
    "dwarf_cu_info": (c_int, _P, _P, _P, _P, _P, _P, _P, _P),
    "dwarf_getfuncs": (c_ssize_t, _P, Visitor, _P, c_ssize_t),
    "dwarf_child": (c_int, _P, _P),
    "dwarf_siblingof": (c_int, _P, _P),
    "dwarf_tag": (c_int, _P),
    "dwarf_attr": (_P, _P, c_int, _P),
    "dwarf_attr_integrate": (_P, _P, c_int, _P),
    "dwarf_formstring": (c_char_p, _P),
    "dwarf_formudata": (c_int, _P, _P),
    "dwarf_getsrcfiles": (c_int, _P, _P, _P),
    "dwarf_getsrclines": (c_int, _P, _P, _P),
    "dwarf_filesrc": (c_char_p, _P, c_size_t, _P, _P),
    "dwarf_getsrc_die": (_P, _P, c_uint64),
    "dwarf_linesrc": (c_char_p, _P, _P, _P),
    "dwarf_lineno": (c_int, _P, _P),
    "dwarf_linediscriminator": (c_int, _P, _P),
}


@cache
def library() -> ctypes.CDLL:
    """A wheel carries its own copy. Other installations use the system's."""
    carried = Path(__file__).parents[2].glob("brstack.libs/libdw-*")
    try:
        libdw = ctypes.CDLL(str(next(carried, "libdw.so.1")))
    except OSError:
        raise UnsupportedError(
            "finding source lines needs elfutils' libdw: install libdw1 (Debian, Ubuntu) or "
            "elfutils-libs (Fedora, RHEL)"
        ) from None
    for name, (result, *parameters) in _PROTOTYPES.items():
        function = getattr(libdw, name)
        function.restype, function.argtypes = result, parameters
    libdw.elf_version(_EV_CURRENT)
    return libdw


def version() -> tuple[int, ...]:
    return tuple(map(int, library().dwfl_version(None).split(b".")[:2]))


def last_error() -> str:
    return os.fsdecode(library().dwarf_errmsg(-1))


class Dwarf:
    """One file's DWARF, open in libdw. Raises OSError or FormatError."""

    def __init__(self, elf: Elf) -> None:
        self.handle = self._elf = None
        self._libdw = libdw = library()
        self._headers = elf
        with open_regular(elf.name) as file:
            self._elf = libdw.elf_begin(file.fileno(), _ELF_C_READ_MMAP_PRIVATE, None)
            self._hide_unused_sections(elf)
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
        """
        order, size = self._headers.order, 8 if self._headers.is_64_bit else 4
        table = self._lines[offset:]
        if len(table) < 4:
            return
        table = table[: 4 + struct.unpack_from(order + "I", table)[0]]
        set_address = re.escape(bytes([0, 1 + size, 2]) + bytes(size))
        for found in re.finditer(set_address, table):
            table[found.end() - (1 if order == "<" else size)] = 0xF0

    @cached_property
    def _lines(self) -> memoryview:
        for number, section in enumerate(self._headers.sections):
            if section.name in (".debug_line", ".zdebug_line"):
                data = self._libdw.elf_getdata(self._libdw.elf_getscn(self._elf, number), None)
                if data and data[0].start:
                    contents = (ctypes.c_char * data[0].size).from_address(data[0].start)
                    return memoryview(contents).cast("B")
        return memoryview(b"")

    def _hide_unused_sections(self, elf: Elf) -> None:
        """libdw would decompress them all, and open whatever path `.gnu_debugaltlink` gives."""
        header = _SectionHeader()
        for number, section in enumerate(elf.sections):
            if "debug" in section.name and section.name not in _USED_SECTIONS:
                handle = self._libdw.elf_getscn(self._elf, number)
                if self._libdw.gelf_getshdr(handle, header):
                    header[1] = SHT_NOBITS
                    self._libdw.gelf_update_shdr(handle, header)

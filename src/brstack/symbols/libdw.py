"""elfutils' libdw, which reads DWARF: its types, and the functions that brstack calls.

It is loaded when it is first wanted, so building brstack takes none of its files.
"""

import ctypes
import os
from ctypes import c_char_p, c_int, c_size_t, c_ssize_t, c_uint64, c_void_p
from functools import cache
from pathlib import Path

from brstack.model.errors import UnsupportedError


class Die(ctypes.Array[c_uint64]):
    """One entry of the debug information. Its first word is its place in memory."""

    _type_, _length_ = c_uint64, 4


class _SectionData(ctypes.Structure):
    _fields_ = ("start", c_void_p), ("kind", c_int), ("version", c_int), ("size", c_size_t)


Attribute = c_uint64 * 3
Visitor = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)

_EV_CURRENT = 1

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
    "dwarf_cu_die": (_P, _P, _P, _P, _P, _P, _P, _P, _P),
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
    "dwarf_onesrcline": (_P, _P, c_size_t),
    "dwarf_lineaddr": (c_int, _P, _P),
    "dwarf_lineendsequence": (c_int, _P, _P),
    "dwarf_linecol": (c_int, _P, _P),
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
            "source lines and call stacks need elfutils' libdw: install libdw1 (Debian, Ubuntu) "
            "or elfutils-libs (Fedora, RHEL)"
        ) from None
    for name, (result, *parameters) in _PROTOTYPES.items():
        function = getattr(libdw, name)
        function.restype, function.argtypes = result, parameters
    libdw.elf_version(_EV_CURRENT)
    return libdw


@cache
def address_of(name: str) -> int:
    """Where one of its functions is, for compiled loops that call it without ctypes."""
    return ctypes.cast(library()[name], c_void_p).value or 0


def version() -> tuple[int, ...]:
    return tuple(map(int, library().dwfl_version(None).split(b".")[:2]))


def last_error() -> str:
    return os.fsdecode(library().dwarf_errmsg(-1))

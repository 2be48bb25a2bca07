"""Turns the areas that QEMU's own process has mapped into the guest program's mappings."""

import mmap
import os
from contextlib import suppress
from typing import NamedTuple

from brstack.engines.common import procfs
from brstack.engines.common.process_files import mapped_file
from brstack.model.errors import FormatError
from brstack.model.events import Mapping
from brstack.symbols.elf import Elf

_PAGE = 4096


class CodeArea(NamedTuple):
    """One of the program's mappings that code has run from.

    `is_the_file` is False if the bytes may be other than a file's.
    """

    mapping: Mapping
    is_the_file: bool


def code_area(line: bytes, shift: int, address: int, pid: int) -> CodeArea:
    """The part of an area, given as a line of /proc/PID/maps, that has code at `address`."""
    area = procfs.parse_area(os.fsdecode(line))
    mapping = area.mapping(0, 0)._replace(start=area.start - shift)
    # QEMU only reads the guest's code, so it maps none of it as executable.
    mapping = mapping._replace(protection=mapping.protection | mmap.PROT_EXEC)
    if mapping.path == procfs.ANONYMOUS:
        return CodeArea(mapping._replace(offset=mapping.start), False)
    found = mapped_file(area.mapping(0, pid), may_look_here=True)
    with suppress(OSError, FormatError), found as path, Elf.open(path) as image:
        mapping = _narrowed(mapping, image, address - mapping.start + mapping.offset)
        return CodeArea(mapping._replace(build_id=image.build_id), "w" not in area.permissions)
    return CodeArea(mapping, False)


def _narrowed(mapping: Mapping, image: Elf, position: int) -> Mapping:
    """The host has joined the code to the read-only segments beside it."""
    for segment in image.segments:
        if 0 <= position - segment.offset < segment.file_size:
            low = max(segment.offset & -_PAGE, mapping.offset)
            high = segment.offset + segment.file_size + _PAGE - 1 & -_PAGE
            size = min(high, mapping.offset + mapping.size) - low
            return mapping._replace(
                start=mapping.start + low - mapping.offset, size=size, offset=low
            )
    return mapping

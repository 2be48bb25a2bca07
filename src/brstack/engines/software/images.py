"""What the engine needs from the ELF files that a process has mapped."""

import os
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from brstack.engines.procfs import Area
from brstack.engines.software.memory import Memory
from brstack.model.errors import FormatError
from brstack.symbols.elf import Elf, Segment

VDSO = "[vdso]"
_LEAK_CHECKER_NAMES = (b"\0libasan.", b"\0liblsan.", b"\0__lsan_", b"\0__asan_init\0")


class Image(NamedTuple):
    build_id: bytes = b""
    build_id_address: int | None = None
    segments: tuple[Segment, ...] = ()
    # The ELF addresses of its rseq descriptors.
    descriptors: range = range(0)


def image_of(tid: int, area: Area, memory: Memory) -> Image:
    """An empty image, if the area maps no ELF file that we can find."""
    if area.path == VDSO:
        with suppress(FormatError):  # the process has just ended, or run exec
            return _describe(Elf(memory.read(area.start, area.end - area.start)))
    mapped = f"/proc/{tid}/map_files/{area.start:x}-{area.end:x}"
    for path in area.path, f"/proc/{tid}/root{area.path}", f"/proc/{tid}/exe", mapped:
        with suppress(OSError, FormatError):
            if area.inode and (file := _File.at(path)).inode == area.inode:
                return _image(file)
    return Image()


class Links(NamedTuple):
    """What a program's symbols and libraries show that it may do."""

    ptrace: bool = False
    leak_checker: bool = False


def links_of(tid: int) -> Links:
    try:
        return _links(_File.at(f"/proc/{tid}/exe"))
    except (OSError, FormatError):
        return Links()


class _File(NamedTuple):
    """A key for what has been read from a file, whichever path led to it."""

    path: str
    device: int
    inode: int
    modified: int

    @classmethod
    def at(cls, path: str) -> "_File":
        status = os.stat(path)
        return cls(path, status.st_dev, status.st_ino, status.st_ctime_ns)

    def __hash__(self) -> int:
        return hash(self[1:])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _File) and self[1:] == other[1:]


@lru_cache(1024)
def _image(file: _File) -> Image:
    with Elf.open(file.path) as elf:
        return _describe(elf)


@lru_cache(1024)
def _links(file: _File) -> Links:
    with Elf.open(file.path) as elf:
        is_dynamic = elf.section(".interp") is not None
        strings = elf.section(".dynstr" if is_dynamic else ".strtab")
        names = elf.contents(strings) if strings else b""
    return Links(b"\0ptrace\0" in names, any(name in names for name in _LEAK_CHECKER_NAMES))


def _describe(elf: Elf) -> Image:
    section = elf.section("__rseq_cs")
    descriptors = (
        range(section.address, section.address + section.size, 32) if section else range(0)
    )
    return Image(elf.build_id, elf.build_id_address, elf.segments, descriptors)

"""What the engine needs from the ELF files that a process has mapped."""

import os
import stat
from contextlib import suppress
from functools import cache, lru_cache
from typing import BinaryIO, NamedTuple
from weakref import WeakValueDictionary

from brstack.engines.common import libc, procfs
from brstack.engines.common.held_files import Bookmark, Held
from brstack.engines.common.process_files import mapped_file, path_of
from brstack.engines.common.procfs import Area
from brstack.engines.software.tracing.memory import check_descriptor
from brstack.model.errors import FormatError
from brstack.symbols.elf import Elf, Segment

VDSO = "[vdso]"
# Nothing else checks a section's size.
_MOST_DESCRIPTORS = 1 << 14
_LEAK_CHECKER_NAMES = (b"\0libasan.", b"\0liblsan.", b"\0__lsan_", b"\0__asan_init\0")


class ElfFacts(NamedTuple):
    build_id: bytes = b""
    build_id_address: int | None = None
    segments: tuple[Segment, ...] = ()
    # The ELF addresses of its rseq descriptors.
    descriptors: range = range(0)


class CodeFile:
    """A file that a process has mapped, within reach for as long as some process has."""

    def __init__(self, version: "_File") -> None:
        self.descriptor = -1
        self.descriptor = os.open(version.path, os.O_RDONLY | os.O_NONBLOCK)
        self.id = version.device, version.inode
        self.modified = version.modified
        opened = os.fstat(self.descriptor)
        if (opened.st_dev, opened.st_ino) != self.id:  # the path has just come to mean another
            raise FileNotFoundError
        self._written = opened.st_mtime_ns, opened.st_size
        check_descriptor(self.descriptor)
        try:
            self.image = _image(version._replace(path=path_of(self.descriptor)))
        except FormatError:
            self.image = ElfFacts()
        self._bookmark: Bookmark | None = None

    def unpin(self, tid: int) -> None:
        """Bursts see an exit late, and by then the program's parent may want to unmount this."""
        with suppress(OSError):
            if self._bookmark is None:
                found = Held.at(path_of(self.descriptor))
                if found.blocks_unmount(tid):
                    self._bookmark = Bookmark(found, tid)
                    os.close(self.descriptor)
                    self.descriptor = -1

    def reopen(self) -> BinaryIO:
        """Raises OSError if the file is no longer at its path."""
        found = self._bookmark and self._bookmark.open()
        return open(found.path if found else os.dup(self.descriptor), "rb", 0)

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)

    @property
    def has_changed(self) -> bool:
        with suppress(OSError):  # as when a file has been replaced on NFS
            found = self._bookmark and self._bookmark.open()
            now = os.stat(found.path if found else self.descriptor)
            return (now.st_mtime_ns, now.st_size) != self._written
        return True

    def read(self, offset: int, size: int) -> bytes:
        """Empty if the file is no longer at its path."""
        if self._bookmark is None:
            return os.pread(self.descriptor, size, offset)
        return self._bookmark.read(offset, size)


class OwnVdso:
    """Every 64-bit process has the same vDSO, and only our own copy can be trusted."""

    id, modified, has_changed = (0, 0), 0, False

    def __init__(self) -> None:
        areas = [area for area in procfs.areas(os.getpid()) if area.path == VDSO]
        self._code = b"".join(libc.view(area.start, area.end - area.start) for area in areas)
        self.image = _describe(Elf(self._code)) if areas else ElfFacts()

    def read(self, offset: int, size: int) -> bytes:
        return self._code[offset : offset + size]


MappedFile = CodeFile | OwnVdso

own_vdso = cache(OwnVdso)
_open_files: WeakValueDictionary[tuple[int, ...], CodeFile] = WeakValueDictionary()


def file_of(tid: int, area: Area) -> MappedFile | None:
    """None if the area maps no file that we can find."""
    if area.path == VDSO:
        return own_vdso()
    if area.inode:
        with suppress(OSError), mapped_file(area.mapping(0, tid)) as path:
            version = _File.at(path)
            if (file := _open_files.get(version[1:])) is None:
                file = _open_files[version[1:]] = CodeFile(version)
            return file
    return None


def changed_files() -> list[CodeFile]:
    return [file for file in _open_files.values() if file.has_changed]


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
        if not stat.S_ISREG(status.st_mode):
            raise FileNotFoundError
        return cls(path, status.st_dev, status.st_ino, status.st_ctime_ns)

    def __hash__(self) -> int:
        return hash(self[1:])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _File) and self[1:] == other[1:]


@lru_cache(1024)
def _image(file: _File) -> ElfFacts:
    with Elf.open(file.path) as elf:
        return _describe(elf)


@lru_cache(1024)
def _links(file: _File) -> Links:
    with Elf.open(file.path) as elf:
        is_dynamic = elf.section(".interp") is not None
        strings = elf.section(".dynstr" if is_dynamic else ".strtab")
        names = elf.contents(strings) if strings else b""
    return Links(b"\0ptrace\0" in names, any(name in names for name in _LEAK_CHECKER_NAMES))


def _describe(elf: Elf) -> ElfFacts:
    section = elf.section("__rseq_cs")
    descriptors = (
        range(section.address, section.address + section.size, 32) if section else range(0)
    )
    return ElfFacts(
        elf.build_id, elf.build_id_address, elf.segments, descriptors[:_MOST_DESCRIPTORS]
    )

"""The headers of an ELF image, of any class and byte order.

The recorder reads these while the program waits, so the module imports nothing heavy.
"""

import os
import stat
import struct
from collections.abc import Iterator
from functools import cached_property
from io import BytesIO
from itertools import islice
from typing import BinaryIO, NamedTuple, Self

from brstack.arch.processors import PROCESSORS, Processor
from brstack.model.errors import FormatError

ET_EXEC = 2
ET_DYN = 3

SHT_SYMTAB = 2
SHT_NOTE = 7
SHT_NOBITS = 8
SHT_DYNSYM = 11

SHF_ALLOC = 2
SHF_EXECINSTR = 4

PT_DYNAMIC = 2
PT_INTERP = 3

_PT_LOAD = 1
_PT_NOTE = 4
_NT_GNU_BUILD_ID = 3
_SHN_XINDEX = 0xFFFF

# What lies past these is ignored. A file could otherwise have every header name all of its bytes.
_MOST_SECTIONS = 1 << 20
_MOST_SEGMENTS = 1 << 10
_MOST_NOTE_AREAS = 64
_MOST_NOTE_BYTES = 1 << 16
_LONGEST_SECTION_NAME = 256
_LONGEST_STRING = 1 << 20


class Segment(NamedTuple):
    """An ELF program header."""

    kind: int
    flags: int
    offset: int
    address: int
    file_size: int
    memory_size: int
    alignment: int

    @property
    def executable(self) -> bool:
        return bool(self.flags & 1)


class Section(NamedTuple):
    """An ELF section header."""

    name: str
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def open_regular(path: str | os.PathLike[str]) -> BinaryIO:
    """Opens a path that a recording named, and so never a FIFO, a device or a file of the kernel's.

    The likes of /proc/kmsg and a device's memory in /sys pass for regular files.
    """
    status = None if "\0" in os.fspath(path) else os.stat(path)
    if (
        status is None
        or not stat.S_ISREG(status.st_mode)
        or (not status.st_blocks and os.path.realpath(path).startswith(("/proc/", "/sys/")))
    ):
        raise FormatError(f"{os.fspath(path)!r} is not a regular file")
    return open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb")


def read_regular(path: str) -> bytes:
    """Empty if the file cannot be read."""
    try:
        with open_regular(path) as file:
            return file.read()
    except (OSError, FormatError):
        return b""


def string_at(table: bytes, offset: int, longest: int = _LONGEST_STRING) -> bytes:
    end = table.find(b"\0", offset, offset + longest)
    return table[offset : offset + longest if end < 0 else end]


def find_build_id(notes: bytes, order: str = "=", alignment: int = 4) -> tuple[bytes, int] | None:
    """The GNU build id among some notes, and where in them it starts."""
    padding = 7 if alignment == 8 else 3
    offset = 0
    while offset + 12 <= len(notes):
        name_size, size, kind = struct.unpack_from(order + "3I", notes, offset)
        name = notes[offset + 12 : offset + 12 + name_size]
        start = (offset + 12 + name_size + padding) & ~padding
        if kind == _NT_GNU_BUILD_ID and name == b"GNU\0" and start + size <= len(notes):
            return notes[start : start + size], start
        offset = (start + size + padding) & ~padding
    return None


class Elf:
    """An open image. Tables that lie beyond the end of the file read as empty or short."""

    def __init__(self, source: bytes | BinaryIO, name: str = "the image") -> None:
        self._file = BytesIO(source) if isinstance(source, bytes) else source
        self.name = name
        self.size = self._file.seek(0, os.SEEK_END)
        header = self.read(0, 64)
        if len(header) < 64 or header[:4] != b"\x7fELF" or not {*header[4:6]} <= {1, 2}:
            raise FormatError(f"{name} is not an ELF file")
        self.is_64_bit = header[4] == 2
        self.order = "<" if header[5] == 1 else ">"
        layout = "HH4xQQQ6x5H" if self.is_64_bit else "HH4xIII6x5H"
        fields: tuple[int, ...] = struct.unpack_from(self.order + layout, header, 16)
        self.kind, self.machine, self.entry, self._segments_at, self._sections_at = fields[:5]
        self._segment_count, _, self._section_count, self._names_index = fields[6:]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Raises OSError or FormatError. Close the result, or use it in a `with`."""
        file = open_regular(path)
        try:
            return cls(file, os.fspath(path))
        except BaseException:
            file.close()
            raise

    def close(self) -> None:
        """Later reads open the file afresh, so that thousands of images can be kept."""
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def read(self, offset: int, size: int) -> bytes:
        """Bytes by file offset."""
        if not 0 <= offset < self.size:
            return b""
        size = min(size, self.size - offset)
        if not self._file.closed:
            self._file.seek(offset)
            return self._file.read(size)
        with open_regular(self.name) as file:
            file.seek(offset)
            return file.read(size)

    def read_at(self, address: int, size: int) -> bytes:
        """Bytes by ELF address, up to the end of their segment."""
        for segment in self.segments:
            skip = address - segment.address
            if 0 <= skip < segment.file_size:
                return self.read(segment.offset + skip, min(size, segment.file_size - skip))
        return b""

    def contents(self, section: Section) -> bytes:
        return b"" if section.kind == SHT_NOBITS else self.read(section.offset, section.size)

    def rows(self, layout: str, offset: int, count: int) -> Iterator[tuple[int, ...]]:
        """The whole rows of a table, given their `struct` layout without a byte order."""
        row = struct.Struct(self.order + layout)
        table = self.read(offset, count * row.size)
        return row.iter_unpack(table[: len(table) - len(table) % row.size])

    @cached_property
    def processor(self) -> Processor | None:
        """None if it is not supported."""
        own = self.machine, self.order
        return next((p for p in PROCESSORS.values() if (p.elf_machine, p.order) == own), None)

    @cached_property
    def _program_headers(self) -> list[Segment]:
        where = self._segments_at, min(self._segment_count, _MOST_SEGMENTS)
        if self.is_64_bit:
            return [Segment._make(row) for row in self.rows("IIQQ8xQQQ", *where)]
        return [
            Segment(kind, flags, offset, address, file_size, size, alignment)
            for kind, offset, address, file_size, size, flags, alignment in self.rows(
                "III4xIIII", *where
            )
        ]

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        """The loadable segments."""
        return tuple(segment for segment in self._program_headers if segment.kind == _PT_LOAD)

    def segment_contents(self, kind: int) -> bytes:
        found = (self.read(s.offset, s.file_size) for s in self._program_headers if s.kind == kind)
        return next(found, b"")

    @cached_property
    def sections(self) -> tuple[Section, ...]:
        layout = "IIQQQQIIQQ" if self.is_64_bit else "10I"
        first = next(self.rows(layout, self._sections_at, 1), None)
        if not self._sections_at or first is None:
            return ()
        # Numbers too large for the file header are kept in the first section's.
        count = min(self._section_count or first[5], _MOST_SECTIONS)
        rows = list(self.rows(layout, self._sections_at, count))
        index = first[6] if self._names_index == _SHN_XINDEX else self._names_index
        names = self.read(*rows[index][4:6]) if index < len(rows) else b""
        return tuple(
            Section(os.fsdecode(string_at(names, at, _LONGEST_SECTION_NAME)), *numbers)
            for at, *numbers in rows
        )

    def section(self, name: str) -> Section | None:
        return next((section for section in self.sections if section.name == name), None)

    def _note_areas(self) -> Iterator[tuple[int, int, int, int]]:
        for segment in self._program_headers:
            if segment.kind == _PT_NOTE:
                yield segment.offset, segment.file_size, segment.alignment, segment.address
        for section in self.sections:
            if section.kind == SHT_NOTE:
                yield section.offset, section.size, section.alignment, section.address

    @cached_property
    def _build_id_note(self) -> tuple[bytes, int | None]:
        for offset, size, alignment, address in islice(self._note_areas(), _MOST_NOTE_AREAS):
            notes = self.read(offset, min(size, _MOST_NOTE_BYTES))
            if found := find_build_id(notes, self.order, alignment):
                return found[0], address + found[1] if address else None
        return b"", None

    @property
    def build_id(self) -> bytes:
        """Empty if the image has none."""
        return self._build_id_note[0]

    @property
    def build_id_address(self) -> int | None:
        """The ELF address of the id's own bytes, if they are loaded."""
        return self._build_id_note[1]


def load_bias(segments: tuple[Segment, ...], start: int, size: int, offset: int) -> int | None:
    """What the loader added to ELF addresses, given one executable mapping of the file.

    Several segments can share a mapping's first page, and that page's size is not recorded. The
    code that the mapping holds most of is the segment that it was made for.
    """

    def claim(segment: Segment) -> tuple[bool, int]:
        end = min(segment.offset + segment.file_size, offset + size)
        overlap = end - max(segment.offset, offset)
        return overlap > 0 and segment.executable, overlap

    best = max(segments, key=claim, default=None)
    if best is None or claim(best)[1] <= 0:
        return None
    return start - offset + best.offset - best.address

"""A recording's bytes: from a file, a directory, a pipe or standard input, compressed or not."""

import io
import os
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING

from brstack.formats.expansion import STREAMED
from brstack.formats.mapped_file import MappedFile
from brstack.model.errors import BrstackError, FormatError, UsageError, warn

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_CHUNK = 1 << 20
_START_SIZE = 16
# The libraries, by magic number. pzstd begins with a frame that holds no data.
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ\0": "lzma",
    b"(\xb5/\xfd": "zstandard",
    b"P*M\x18": "zstandard",
}


class InputFile:
    """An open input, whose bytes a reader can map or stream.

    `start` holds the first bytes, after decompression, and `head` some more.

    A pipe can be read only once.
    """

    _descriptor = -1

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self.name = "standard input" if self.path == "-" else self.path
        if self.path == "-" and os.isatty(0):
            raise UsageError("standard input is a terminal: pipe a recording in, or name a file")
        if self.path != "-" and os.path.isdir(self.path):
            is_bundle = os.path.isfile(os.path.join(self.path, "trace.json"))
            self.path = os.path.join(self.path, "trace.json" if is_bundle else "data")
            if not os.path.isfile(self.path):
                raise FormatError(f"{self.name} is a directory, and not one that perf recorded")
        try:
            self._descriptor = os.dup(0) if self.path == "-" else os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise BrstackError(f"cannot read {self.name}: {error.strerror}") from None
        self._can_rewind = stat.S_ISREG(os.fstat(self._descriptor).st_mode)
        self.damage: list[str] = []
        self._whole: MappedFile | None = None
        self._maps: list[MappedFile] = []
        self._compression = ""
        self._taken = 0
        self._size = os.fstat(self._descriptor).st_size if self._can_rewind else None
        # Bytes read and in all. A reader that maps the file keeps this up to date itself.
        self.progress = 0, self._size
        self._unread: Iterator[bytes] | None = self._read()
        self.head = _gather(self._unread)
        self.start = self.head[:_START_SIZE]
        self.is_regular = self._can_rewind and not self._compression

    def chunks(self, offset: int = 0) -> Iterator[bytes]:
        """All of the contents from an offset within `start`, as soon as each piece is there."""
        rest, self._unread = self._unread, None
        if rest is None:
            if not self._can_rewind:
                raise UsageError(f"{self.name} is a stream, which can be read only once")
            rest = self._read()
            self.head = _gather(rest)
        yield self.head[offset:]
        yield from rest

    def map(self) -> MappedFile:
        """The whole contents. Unless they are a plain file, they go to a temporary one first."""
        if self._whole is None:
            self._whole = self.map_part(self._descriptor) if self.is_regular else self._map_copy()
        return self._whole

    def tail(self, size: int) -> bytes:
        """The last bytes. A stream has none, unless it has been mapped."""
        if self._whole is not None and not self.is_regular:
            return self._whole[-size:]
        if not self.is_regular or self._size is None:
            return b""
        return os.pread(self._descriptor, min(size, self._size), max(self._size - size, 0))

    def map_part(self, descriptor: int) -> MappedFile:
        """Maps one of the files that make up the recording."""
        self._maps.append(MappedFile(descriptor))
        return self._maps[-1]

    def admit(self, size: int) -> None:
        """Raises LimitError if the chunks so far cannot plausibly stand for this many bytes."""
        STREAMED.check(self._taken, size, self.name)

    @property
    def is_mapped(self) -> bool:
        return self._whole is not None

    def check_intact(self) -> bool:
        """Warns if a mapped file has changed, since what was last read of it may be wrong."""
        for file in self._maps:
            if file.has_changed:
                self._warn(f"{self.name} was cut short or rewritten while it was being read")
                return False
        return True

    def report_damage(self, message: str) -> None:
        # A file that has changed looks damaged in many ways.
        if self.check_intact():
            self._warn(message)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close

    def _warn(self, message: str) -> None:
        if message not in self.damage:
            self.damage.append(message)
            warn(message)

    def _map_copy(self) -> MappedFile:
        import tempfile

        with tempfile.TemporaryFile() as copy:
            copy.writelines(self.chunks())
            copy.flush()
            return MappedFile(copy.fileno())

    def _read(self) -> Iterator[bytes]:
        pieces = self._pieces()
        head = _gather(pieces)
        for magic, compression in _COMPRESSIONS.items():
            if head.startswith(magic):
                self._compression = compression
                yield from self._decompress(io.BufferedReader(_Rejoined(head, pieces)))
                return
        yield head
        yield from pieces

    def _pieces(self) -> Iterator[bytes]:
        offset, size = 0, 4096
        while piece := (
            os.pread(self._descriptor, size, offset)
            if self._can_rewind
            else os.read(self._descriptor, size)
        ):
            offset, size = offset + len(piece), _CHUNK
            self._taken, self.progress = offset, (offset, self._size)
            yield piece

    def _decompress(self, file: "io.BufferedReader[_Rejoined]") -> Iterator[bytes]:
        import importlib

        stream = importlib.import_module(self._compression).open(file, "rb")
        offset = 0
        while True:
            try:
                piece = stream.read1(_CHUNK)
            # The four libraries report damage through six unrelated exceptions.
            except Exception as error:
                self.report_damage(f"{self.name} does not unpack beyond offset {offset}: {error}")
                return
            if not piece:
                return
            offset += len(piece)
            self.admit(offset)
            yield piece


class _Rejoined(io.RawIOBase):
    """A file made of the bytes already read from a stream, and then the rest."""

    name = ""

    def __init__(self, head: bytes, rest: Iterator[bytes]) -> None:
        self._piece = memoryview(head)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        self._piece = self._piece or memoryview(next(self._rest, b""))
        target = memoryview(buffer)
        size = min(len(target), len(self._piece))
        target[:size], self._piece = self._piece[:size], self._piece[size:]
        return size


def _gather(pieces: Iterator[bytes]) -> bytes:
    """The first pieces, joined until they are enough to tell the format by."""
    head = b""
    while len(head) < _START_SIZE and (piece := next(pieces, None)) is not None:
        head += piece
    return head

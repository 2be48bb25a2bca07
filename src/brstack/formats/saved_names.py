"""The names of generated code, as they are saved at the very end of a perf.data or a trace.

They are known only when recording ends, and wanted from the first sample on, so a reader finds them
from the file's end. Other readers never look there. perf's pipe mode has only records, so there
they are in event updates of a kind of our own, which perf passes over.
"""

import struct
from collections.abc import Mapping
from typing import TYPE_CHECKING

from brstack.formats.expansion import HELD
from brstack.formats.perf_data import abi, encode
from brstack.model.embedded import EmbeddedFiles
from brstack.model.errors import LimitError, warn

if TYPE_CHECKING:
    from brstack.formats.input_file import InputFile

# The last letter is the version.
_MAGIC = b"brs-jit1"
_FOOTER = struct.Struct("<Q8s")
_PROCESS = struct.Struct("<IQ")
# Starts a record's body, with an event's id and the size of its piece. It also ends the last.
_IN_RECORDS = b"brs-jip1"
KIND = int.from_bytes(_IN_RECORDS, "little")
_PREFIX = struct.Struct("<3Q")
_PIECE = 60_000


def pack(jitdumps: Mapping[int, bytes]) -> bytes:
    """One zstd frame of each pid, size and jitdump; then the frame's size and the magic."""
    if not jitdumps:
        return b""
    import zstandard

    parts = (_PROCESS.pack(pid, len(dump)) + dump for pid, dump in jitdumps.items())
    frame = zstandard.ZstdCompressor(write_checksum=True).compress(b"".join(parts))
    return frame + _FOOTER.pack(len(frame), _MAGIC)


def as_records(packed: bytes) -> bytes:
    """For pipe mode. The last record has no piece, but the size of them all."""
    if not packed:
        return b""
    frame = packed[: -_FOOTER.size]
    pieces = (frame[at : at + _PIECE] for at in range(0, len(frame), _PIECE))
    records = b"".join(_record(len(piece), piece) for piece in pieces)
    size = len(records) + len(_record(0, bytes(_FOOTER.size))) - _FOOTER.size
    return records + _record(0, _FOOTER.pack(size, _IN_RECORDS))


def _record(size: int, rest: bytes) -> bytes:
    return encode.record(abi.Record.EVENT_UPDATE, _PREFIX.pack(KIND, 1, size) + rest)


class RecordReader:
    """Gathers the names from their records, which a stream brings after its last sample."""

    def __init__(self, embedded: EmbeddedFiles) -> None:
        self._embedded, self._frame = embedded, bytearray()

    def add(self, body: memoryview) -> None:
        _, _, size = _PREFIX.unpack_from(body)
        self._frame += body[_PREFIX.size :][:size]
        if not size:
            frame, self._frame = bytes(self._frame), bytearray()
            if not self._embedded.generated:
                _unpack(frame, self._embedded)


def read(source: "InputFile", embedded: EmbeddedFiles) -> None:
    """Adds each process's jitdump. Damage costs only these names."""
    footer = source.tail(_FOOTER.size)
    if len(footer) < _FOOTER.size or not footer.endswith((_MAGIC, _IN_RECORDS)):
        return
    ending = source.tail(_FOOTER.unpack(footer)[0] + _FOOTER.size)
    if footer.endswith(_MAGIC):
        return _unpack(ending[: -_FOOTER.size], embedded)
    reader, records = RecordReader(embedded), memoryview(ending)
    while (size := int.from_bytes(records[6:8], "little")) >= 8 + _PREFIX.size <= len(records):
        reader.add(records[8:size])
        records = records[size:]


def _unpack(frame: bytes, embedded: EmbeddedFiles) -> None:
    import zstandard

    from brstack.symbols.generated import perf_map_path

    at = 0
    try:
        HELD.check(len(frame), zstandard.frame_content_size(frame), "the recording")
        contents = zstandard.decompress(frame)
        while at < len(contents):
            pid, size = _PROCESS.unpack_from(contents, at)
            at += _PROCESS.size + size
            embedded.generated[perf_map_path(pid)] = contents[at - size : at]
    except (zstandard.ZstdError, struct.error, LimitError):
        warn("the names of generated code at the end of the recording are damaged")

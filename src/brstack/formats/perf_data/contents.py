"""Carries a guest's kallsyms, vDSO and kernel code in records that perf passes over silently.

Each is an event update of a kind of our own, with a build id and a piece of one zstd frame. A
piece that is not full is the last. Code is in stretches, each after its address and size.
"""

import struct
from collections.abc import Iterator

from brstack.formats.expansion import HELD
from brstack.formats.perf_data import abi, encode
from brstack.model.embedded import EmbeddedFiles
from brstack.model.events import KERNEL_PID, Code, Mapping

# The last letter is the version.
_CONTENTS, _CODE = KINDS = tuple(int.from_bytes(k, "little") for k in (b"brs-map1", b"brs-txt1"))
_PREFIX = struct.Struct("<2Q20sI")
_STRETCH = struct.Struct("<QI")
_PIECE = 60_000


class ContentsWriter:
    """Turns a guest's symbols, vDSO and code into records, each thing once."""

    def __init__(self) -> None:
        self._written: set[bytes] = set()
        self._kernel = b""
        self._code = bytearray()

    def add_mapping(self, mapping: Mapping) -> bytes:
        if not mapping.contents or mapping.build_id in self._written:
            return b""
        self._written.add(mapping.build_id)
        if mapping.pid == KERNEL_PID:
            self._kernel = mapping.build_id
        return _records(_CONTENTS, mapping.build_id, mapping.contents)

    def add_code(self, code: Code) -> None:
        if code.pid == KERNEL_PID and self._kernel:
            self._code += _STRETCH.pack(code.address, len(code.data)) + code.data

    def take_code(self) -> bytes:
        """The records that must precede the next samples."""
        code, self._code = self._code, bytearray()
        return _records(_CODE, self._kernel, bytes(code)) if code else b""


class ContentsReader:
    """Gathers those records into a recording's embedded files.

    Damaged contents are passed over: the samples matter more.
    """

    def __init__(self, embedded: EmbeddedFiles) -> None:
        self._embedded = embedded
        self._frame = bytearray()
        self._packed = self._unpacked = 0

    def add(self, body: memoryview) -> None:
        import zstandard

        kind, _, build_id, size = _PREFIX.unpack_from(body)
        self._frame += body[_PREFIX.size :][:size]
        if size == _PIECE:
            return
        frame, self._frame = bytes(self._frame), bytearray()
        try:
            self._packed += len(frame)
            self._unpacked += max(zstandard.frame_content_size(frame), 0)
            HELD.check(self._packed, self._unpacked, "what the recording holds of its kernel")
            contents = zstandard.decompress(frame)
        except zstandard.ZstdError:
            return
        if kind == _CONTENTS:
            self._embedded.add_file(build_id, contents)
        else:
            self._embedded.add_code(build_id, _stretches(contents))


def _records(kind: int, build_id: bytes, contents: bytes) -> bytes:
    import zstandard

    frame = zstandard.compress(contents)
    pieces = (frame[at : at + _PIECE] for at in range(0, len(frame) + 1, _PIECE))
    bodies = (_PREFIX.pack(kind, 1, build_id, len(piece)) + piece for piece in pieces)
    return b"".join(encode.record(abi.Record.EVENT_UPDATE, body) for body in bodies)


def _stretches(contents: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + _STRETCH.size < len(contents):
        address, size = _STRETCH.unpack_from(contents, at)
        if not size:
            return
        at += _STRETCH.size + size
        yield address, contents[at - size : at]

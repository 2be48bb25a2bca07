"""Carries a mapping's contents in perf.data, in records that perf passes over without a word.

Each is an event update of a kind of our own, with a build id and a piece of one zstd frame. A
piece that is not full is the last.
"""

import struct

from brstack.formats.perf_data import abi, encode
from brstack.symbols import carried

# The last letter is the version.
UPDATE_CONTENTS = int.from_bytes(b"brstack1", "little")
_PREFIX = struct.Struct("<2Q20sI")
_PIECE = 60_000
_LARGEST = 1 << 28


def contents_records(build_id: bytes, contents: bytes) -> bytes:
    import zstandard

    frame = zstandard.compress(contents)
    pieces = (frame[at : at + _PIECE] for at in range(0, len(frame) + 1, _PIECE))
    bodies = (_PREFIX.pack(UPDATE_CONTENTS, 1, build_id, len(piece)) + piece for piece in pieces)
    return b"".join(encode.record(abi.Record.EVENT_UPDATE, body) for body in bodies)


class ContentsReader:
    """Damaged contents are passed over: the samples matter more."""

    def __init__(self) -> None:
        self._frame = bytearray()

    def add(self, body: memoryview) -> None:
        import zstandard

        _, _, build_id, size = _PREFIX.unpack_from(body)
        self._frame += body[_PREFIX.size :][:size]
        if size == _PIECE and len(self._frame) < _LARGEST:
            return
        frame, self._frame = bytes(self._frame), bytearray()
        try:
            if 0 <= zstandard.frame_content_size(frame) <= _LARGEST:
                carried.keep(build_id, zstandard.decompress(frame))
        except zstandard.ZstdError:
            return

"""The names of generated code, as they are saved at the very end of a perf.data or a trace.

They are known only when recording ends, and wanted from the first sample on, so a reader finds them
from the file's end. Other readers never look there.
"""

import struct
from collections.abc import Mapping
from typing import TYPE_CHECKING

from brstack.formats.expansion import HELD
from brstack.model.errors import LimitError, warn

if TYPE_CHECKING:
    from brstack.formats.input_file import InputFile

# The last letter is the version.
_MAGIC = b"brs-jit1"
_FOOTER = struct.Struct("<Q8s")
_PROCESS = struct.Struct("<IQ")


def pack(jitdumps: Mapping[int, bytes]) -> bytes:
    """One zstd frame of each pid, size and jitdump; then the frame's size and the magic."""
    if not jitdumps:
        return b""
    import zstandard

    parts = (_PROCESS.pack(pid, len(dump)) + dump for pid, dump in jitdumps.items())
    frame = zstandard.ZstdCompressor(write_checksum=True).compress(b"".join(parts))
    return frame + _FOOTER.pack(len(frame), _MAGIC)


def read(source: "InputFile") -> dict[int, bytes]:
    """Each process's jitdump. Damage costs only these names."""
    footer = source.tail(_FOOTER.size)
    if len(footer) < _FOOTER.size or not footer.endswith(_MAGIC):
        return {}
    import zstandard

    frame = source.tail(_FOOTER.unpack(footer)[0] + _FOOTER.size)[: -_FOOTER.size]
    jitdumps, at = {}, 0
    try:
        HELD.check(len(frame), zstandard.frame_content_size(frame), source.name)
        contents = zstandard.decompress(frame)
        while at < len(contents):
            pid, size = _PROCESS.unpack_from(contents, at)
            at += _PROCESS.size + size
            jitdumps[pid] = contents[at - size : at]
    except (zstandard.ZstdError, struct.error, LimitError):
        warn(f"the names of generated code at the end of {source.name} are damaged")
    return jitdumps

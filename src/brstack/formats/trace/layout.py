"""The trace file's headers, and its description and events as JSON."""

import json
import struct
import sys
from typing import Any, NamedTuple, get_args

from brstack.model.description import Description, SampledEvent
from brstack.model.errors import FormatError, UnsupportedError
from brstack.model.events import SideBand, TraceOnly
from brstack.model.filters import BranchFilter

MAGIC = b"BRSTRACE"
VERSION = 1
# The magic, the version and the size of the description.
FILE_HEADER = struct.Struct("<8sII")
CHUNK_HEADER = struct.Struct("<4sIIIQQQ")
CHUNK = b"CHNK"
END = b"END."
LARGEST_PART = 1 << 26

Stored = SideBand | TraceOnly
_KINDS = {kind.__name__.lower(): kind for kind in get_args(Stored)}
_TEXTS = ("engine", "recorder", "arch", "hostname", "os_release", "cpu")


class ChunkHeader(NamedTuple):
    """Two zstd frames follow it. A frame of size 0 is left out."""

    magic: bytes = CHUNK
    events_size: int = 0
    runs_size: int = 0
    runs: int = 0
    branches: int = 0
    earliest: int = 0
    latest: int = 0


def require_little_endian() -> None:
    if sys.byteorder != "little":
        raise UnsupportedError("trace files can be used only on little-endian machines")


def pack_description(description: Description) -> bytes:
    fields = {name: getattr(description, name) for name in (*_TEXTS, "command_line")}
    fields["filter"] = description.events[0].branch_filter.words
    text = json.dumps(fields).encode()
    return FILE_HEADER.pack(MAGIC, VERSION, len(text)) + text


def unpack_description(text: bytes) -> Description:
    try:
        fields = json.loads(text)
        texts: dict[str, Any] = {name: str(fields[name]) for name in _TEXTS}
        words = tuple(map(str, fields["command_line"]))
        branch_filter = BranchFilter.parse(str(fields["filter"]))
    except (ValueError, KeyError, TypeError, RecursionError):
        raise FormatError("has a damaged description") from None
    name = "branches" if BranchFilter.K in branch_filter else "branches:u"
    event = SampledEvent(name, branch_filter)
    return Description((event,), command_line=words, format="brstack trace", is_trace=True, **texts)


def pack_event(runs_before: int, event: Stored) -> str:
    """Fields at their defaults are left out."""
    fields = {
        name: value.hex() if isinstance(value, bytes) else value
        for name, value in event._asdict().items()
        if name != "origin" and value != event._field_defaults.get(name)
    }
    return json.dumps([runs_before, type(event).__name__.lower(), fields], separators=(",", ":"))


def unpack_events(text: bytes) -> list[tuple[int, Stored]]:
    """Each event, after the number of the runs that precede it. Unknown kinds are skipped."""
    try:
        return [
            (_checked(int, runs_before), _event(_KINDS[name], fields))
            for runs_before, name, fields in json.loads(text)
            if name in _KINDS
        ]
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise FormatError("an event is damaged") from None


def _event(kind: Any, fields: dict[str, Any]) -> Stored:
    types = kind.__annotations__
    values = {
        name: value
        if name.endswith(("pid", "tid")) and value == -1
        else _checked(types[name], value)
        for name, value in fields.items()
        if name in types
    }
    event: Stored = kind(**values)
    return event


def _checked(kind: type, value: Any) -> Any:
    if kind is bytes:
        return bytes.fromhex(value)
    if kind is bool:
        return bool(value)
    if type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**64):
        raise ValueError(value)
    return value

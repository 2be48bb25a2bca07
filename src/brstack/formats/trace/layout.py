"""The trace file's headers, and its description and events as JSON."""

import json
import struct
import sys
from collections.abc import Container
from typing import Any, NamedTuple, get_args

from brstack.formats.json_text import as_name, load
from brstack.model.description import Description, SampledEvent
from brstack.model.errors import FormatError, UnsupportedError, UsageError
from brstack.model.events import SideBand, TraceOnly
from brstack.model.filters import BranchFilter

MAGIC = b"BRSTRACE"
VERSION = 1
# The magic, the version and the size of the description.
FILE_HEADER = struct.Struct("<8sII")
CHUNK_HEADER = struct.Struct("<4sIIIQQQ")
SECTION_SIZES = struct.Struct("<8I")
CHUNK = b"CHNK"
END = b"END."
LARGEST_PART = 1 << 26
LARGEST_RUNS = 1 << 23

Stored = SideBand | TraceOnly
_KINDS = {kind.__name__.lower(): kind for kind in get_args(Stored)}
_TEXTS = ("engine", "recorder", "arch", "hostname", "os_release", "cpu")
_NARROW = {"pid", "tid", "parent_pid", "parent_tid", "protection", "major", "minor"}


class ChunkHeader(NamedTuple):
    """What precedes each chunk of a trace file.

    Two zstd frames follow it. A frame of size 0 is left out.
    """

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
    fields["partial"] = description.is_partial
    text = json.dumps(fields).encode()
    return FILE_HEADER.pack(MAGIC, VERSION, len(text)) + text


def unpack_description(text: bytes) -> Description:
    try:
        fields = load(text, "the trace's description")
        texts: dict[str, Any] = {name: as_name(fields[name]) for name in _TEXTS}
        words = tuple(as_name(word, LARGEST_PART) for word in fields["command_line"])
        branch_filter = BranchFilter.parse(as_name(fields["filter"]))
    except (ValueError, KeyError, TypeError, UsageError):
        raise FormatError("has a damaged description") from None
    name = "branches" if BranchFilter.K in branch_filter else "branches:u"
    event = SampledEvent(name, branch_filter)
    about = Description((event,), command_line=words, format="brstack trace", **texts)
    return about._replace(is_trace=True, is_partial=bool(fields.get("partial")))


def pack_event(runs_before: int, event: Stored) -> str:
    """Fields at their defaults are left out."""
    fields = {
        name: value.hex() if isinstance(value, bytes) else value
        for name, value in event._asdict().items()
        if name != "origin" and value != event._field_defaults.get(name)
    }
    return json.dumps([runs_before, type(event).__name__.lower(), fields], separators=(",", ":"))


def unpack_events(text: bytes, pids: Container[int] | None = None) -> list[tuple[int, Stored]]:
    """Each event of these processes, after the number of the runs that precede it.

    Unknown kinds are skipped.
    """
    try:
        return [
            (_checked(int, "runs", runs_before), _event(_KINDS[name], fields))
            for runs_before, name, fields in load(text, "a chunk of the trace")
            if name in _KINDS and (pids is None or fields.get("pid") in pids)
        ]
    except (ValueError, TypeError, AttributeError):
        raise FormatError("an event is damaged") from None


def _event(kind: Any, fields: dict[str, Any]) -> Stored:
    types = kind.__annotations__
    values = {name: _checked(types[name], name, fields[name]) for name in fields.keys() & types}
    event: Stored = kind(**values)
    return event


def _checked(kind: object, name: str, value: Any) -> Any:
    if kind is bytes:
        return bytes.fromhex(value)
    if kind is bool:
        return bool(value)
    if kind is str:
        return as_name(value)
    least = -(1 << 31) if name == "code" else -name.endswith(("pid", "tid"))
    bits = 32 if name in _NARROW else 64
    if kind not in (int, int | None) or type(value) is not int or not least <= value < 1 << bits:
        raise ValueError(name)
    return value

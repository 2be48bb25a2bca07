"""Encodes everything in a perf.data but its samples."""

import os
import struct
from collections.abc import Mapping as Table

from brstack import __version__
from brstack.formats.perf_data import abi
from brstack.formats.perf_data.abi import Feature, Misc, Record, Sample
from brstack.formats.perf_data.attr import Attr
from brstack.model.description import Description
from brstack.model.errors import UsageError
from brstack.model.events import KERNEL_PID, Comm, Fork, Lost, Mapping, SideBand

_ID_MASK = 0xFFFFFFFF
# A sample's size must fit in 16 bits.
_DEEPEST, _DEEPEST_WITH_CHAIN = 2700, 2500


def check_depth(depth: int, has_chain: bool = False) -> None:
    most = _DEEPEST_WITH_CHAIN if has_chain else _DEEPEST
    if depth > most:
        raise UsageError(f"a perf.data sample holds at most {most} branches; lower --depth")


def record(kind: int, body: bytes = b"", misc: int = 0) -> bytes:
    body += bytes(-len(body) % 8)
    return struct.pack("<IHH", kind, misc, 8 + len(body)) + body


def side_band(event: SideBand, attr: Attr, inline_build_id: bool = False) -> bytes:
    task = _ids(event.pid, event.tid)
    misc = 0
    match event:
        case Mapping():
            kind, body = Record.MMAP2, task + _mapping(event, inline_build_id)
            misc = Misc.KERNEL if event.pid == KERNEL_PID else Misc.USER
            misc |= Misc.MMAP_BUILD_ID if inline_build_id else 0
        case Comm():
            kind, body = Record.COMM, task + _text(event.name, 8)
            misc = Misc.COMM_EXEC if event.is_exec else 0
        case Lost():
            kind, body = Record.LOST, struct.pack("<QQ", 0, event.number)
        case _:
            kind = Record.FORK if isinstance(event, Fork) else Record.EXIT
            misc = Misc.FORK_EXEC if isinstance(event, Fork) and event.is_synthetic else 0
            body = _ids(event.pid, event.parent_pid, event.tid, event.parent_tid)
            body += struct.pack("<Q", event.time)
    body += task if attr.sample_type & Sample.TID else b""
    body += struct.pack("<Q", event.time) if attr.sample_type & Sample.TIME else b""
    body += bytes(8) if attr.sample_type & Sample.CPU else b""
    return record(kind, body, misc)


def build_id_record(path: str, build_id: bytes, in_kernel: bool) -> bytes:
    build_id = build_id[: abi.BUILD_ID_LIMIT]
    body = struct.pack("<i20sB3x", KERNEL_PID, build_id, len(build_id)) + _text(path, 64)
    misc = Misc.BUILD_ID_SIZE | (Misc.KERNEL if in_kernel else Misc.USER)
    return record(Record.BUILD_ID, body, misc)


def features(description: Description, attr: Attr) -> dict[int, bytes]:
    """The header's optional sections, but for the build ids."""
    machine = os.uname()
    cpus = os.sysconf("SC_NPROCESSORS_CONF"), os.sysconf("SC_NPROCESSORS_ONLN")
    engine = f" ({description.engine} engine)" if description.engine else ""
    # A pipe's record holds 64 KiB, and a command line can be far longer.
    words, room = [], 60_000
    for word in map(_string, description.command_line):
        if (room := room - len(word)) >= 0:
            words.append(word)
    event = attr.pack() + struct.pack("<I", 0) + _string(description.events[0].name)
    sections = {
        Feature.HOSTNAME: _string(description.hostname or machine.nodename),
        Feature.OS_RELEASE: _string(description.os_release or machine.release),
        Feature.VERSION: _string(f"brstack {__version__}{engine}"),
        Feature.ARCH: _string(description.arch or machine.machine),
        Feature.NR_CPUS: struct.pack("<II", *cpus),
        Feature.COMMAND_LINE: struct.pack("<I", len(words)) + b"".join(words),
        Feature.EVENT_DESCRIPTION: struct.pack("<II", 1, attr.size) + event,
    }
    if attr.sample_type & Sample.BRANCH_STACK:
        sections[Feature.BRANCH_STACK] = b""
    return sections


def pipe_header(attr: Attr, sections: Table[int, bytes], event_name: str) -> bytes:
    event_id = struct.pack("<Q", 1)
    name_update = struct.pack("<Q", abi.UPDATE_NAME) + event_id + _text(event_name, 8)
    parts = [abi.MAGIC, struct.pack("<Q", abi.PIPE_HEADER_SIZE)]
    # perf 6.3 looks for the ids after an attr of its own 136 bytes, whatever size ours states.
    parts.append(record(Record.ATTR, attr.pack().ljust(136, b"\0") + event_id))
    parts += (record(Record.FEATURE, struct.pack("<Q", n) + body) for n, body in sections.items())
    return b"".join([*parts, record(Record.EVENT_UPDATE, name_update)])


def file_header(attr: Attr, data_size: int, sections: Table[int, bytes]) -> bytes:
    """All that precedes the data. Without sections, it marks the file as unfinished."""
    entry = attr.pack() + bytes(16)
    attrs = abi.FILE_HEADER_SIZE, len(entry)
    data = sum(attrs), data_size
    event_types = 0 if sections else abi.UNFINISHED, 0
    numbers = struct.pack("<8Q", abi.FILE_HEADER_SIZE, len(entry), *attrs, *data, *event_types)
    present = sum(1 << number for number in sections)
    return abi.MAGIC + numbers + present.to_bytes(32, "little") + entry


def file_trailer(sections: Table[int, bytes], offset: int) -> bytes:
    """All that follows the data, when placed at `offset`."""
    bodies = [sections[number] for number in sorted(sections)]
    offset += 16 * len(bodies)
    table = []
    for body in bodies:
        table.append(struct.pack("<QQ", offset, len(body)))
        offset += len(body)
    return b"".join(table + bodies)


def _mapping(mapping: Mapping, inline_build_id: bool) -> bytes:
    if inline_build_id:
        build_id = mapping.build_id[: abi.BUILD_ID_LIMIT]
        identity = struct.pack("<B3x20s", len(build_id), build_id)
    else:
        file = mapping.major, mapping.minor, mapping.inode, mapping.generation
        identity = struct.pack("<IIQQ", *file)
    extent = struct.pack("<3Q", mapping.start, mapping.size, mapping.offset)
    sharing = abi.MAP_SHARED if mapping.shared else abi.MAP_PRIVATE
    access = struct.pack("<II", mapping.protection, sharing)
    return extent + identity + access + _text(mapping.path, 8)


def _ids(*ids: int) -> bytes:
    return struct.pack(f"<{len(ids)}I", *(number & _ID_MASK for number in ids))


def _text(text: str, alignment: int) -> bytes:
    data = os.fsencode(text)
    return data + bytes(alignment - len(data) % alignment)


def _string(text: str) -> bytes:
    data = _text(text, 64)
    return struct.pack("<I", len(data)) + data

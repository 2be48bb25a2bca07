"""Reads the two files in which runtimes name their generated code: perf maps and jitdump."""

import heapq
import re
import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from brstack.model.errors import warn

JITDUMP_PATH = re.compile(r"/.*/jit-\d+\.dump|/jit-\d+\.dump")

_LINE = re.compile(
    rb"[ \t]*(?:0x)?([0-9a-f]{1,16})[ \t]+(?:0x)?([0-9a-f]{1,16})[ \t](.+)", re.IGNORECASE
)
_LARGEST_MAP = 1 << 29
_MAGIC = 0x4A695444
_ORDERS = {struct.pack(f"{order}I", _MAGIC): order for order in "<>"}
_HEADER_SIZE = 40
_LOAD, _MOVE = 0, 1
_LARGEST_RECORD = 1 << 26


class Function(NamedTuple):
    """Some generated code. Only jitdump gives its bytes, and when it was loaded."""

    start: int
    size: int
    name: bytes
    code: bytes = b""
    time: int = 0


def perf_map_path(pid: int) -> str:
    """Where a runtime writes its map, and so what a process's generated code is called."""
    return f"/tmp/perf-{pid}.map"


def read_perf_map(file: BinaryIO, name: str) -> Iterator[Function]:
    strange = []
    lines = file.read(_LARGEST_MAP).removeprefix(b"\xef\xbb\xbf").splitlines(keepends=True)
    for number, line in enumerate(lines, 1):
        if match := _LINE.match(line.rstrip()):
            yield Function(int(match[1], 16), int(match[2], 16), match[3])
        elif line.strip() and (number == 1 or line.endswith(b"\n")):  # or it is being written
            strange.append(number)
    if strange:
        warn(
            f"{name} has {len(strange)} lines that are not `START SIZE NAME`, which were skipped; "
            f"the first is line {strange[0]}"
        )


def read_jitdump(file: BinaryIO, name: str) -> Iterator[Function]:
    """Each function as it is loaded or moved. A last record that is not whole is being written."""
    header = file.read(_HEADER_SIZE)
    order = _ORDERS.get(header[:4])
    if order is None or len(header) < _HEADER_SIZE:
        warn(f"{name} is not a jitdump file, so generated code may lack names")
        return
    at = max(struct.unpack_from(f"{order}I", header, 8)[0], _HEADER_SIZE)
    loaded: dict[int, Function] = {}
    try:
        while file.seek(at) and len(prefix := file.read(16)) == 16:
            kind, size, time = struct.unpack(f"{order}IIQ", prefix)
            if not 16 <= size <= _LARGEST_RECORD:
                raise struct.error
            body = file.read(size - 16) if kind in (_LOAD, _MOVE) else None
            if body is not None and len(body) < size - 16:
                return
            if body is not None and kind == _LOAD:
                start, length, index = struct.unpack_from(f"{order}16x3Q", body)
                symbol, _, rest = body[40:].partition(b"\0")
                # Any padding lies between the name and the code, as perf reads it.
                code = rest[len(rest) - length :] if length <= len(rest) else b""
                loaded[index] = Function(start, length, symbol, code, time)
                yield loaded[index]
            elif body is not None:
                start, _, index = struct.unpack_from(f"{order}24x3Q", body)
                if index in loaded:
                    yield loaded[index]._replace(start=start, time=time)
            at += size
    except struct.error:
        warn(f"{name} is damaged at offset {at}, so later generated code has no names")


def as_jitdump(functions: Iterable[Function]) -> bytes:
    """What `read_jitdump` reads. A function whose bytes are not known has none after its name."""
    parts = [struct.pack("<3I28x", _MAGIC, 1, _HEADER_SIZE)]
    for index, (start, size, name, code, time) in enumerate(functions):
        body = struct.pack("<8x4Q", start, start, size, index)
        body += name.partition(b"\0")[0] + b"\0" + code
        parts += struct.pack("<IIQ", _LOAD, 16 + len(body), time), body
    return b"".join(parts)


def standing(functions: Iterable[Function]) -> list[Function]:
    """Runtimes reuse memory. These are the functions that no later one covers, by address."""
    by_start = {
        each.start: (-age, each) for age, each in enumerate(functions) if each.size and each.name
    }
    kept: list[Function] = []
    around: list[tuple[int, int]] = []
    for start, (rank, function) in sorted(by_start.items()):
        while around and around[0][1] <= start:
            heapq.heappop(around)
        if not around or rank < around[0][0]:
            kept.append(function)
        heapq.heappush(around, (rank, start + function.size))
    return kept

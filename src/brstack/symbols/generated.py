"""Reads the two files in which runtimes name their generated code: perf maps and jitdump."""

import heapq
import os
import re
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cache
from operator import itemgetter
from typing import BinaryIO, NamedTuple

from brstack.model.errors import warn
from brstack.model.events import Mapping

JITDUMP_PATH = re.compile(r"/.*/jit-\d+\.dump|/jit-\d+\.dump")

_LINE = re.compile(
    rb"[ \t]*(?:0x)?([0-9a-f]{1,16})[ \t]+(?:0x)?([0-9a-f]{1,16})[ \t](.+)", re.IGNORECASE
)
_LARGEST_MAP = 1 << 29
_MAGIC = 0x4A695444
_ORDERS = {struct.pack(f"{order}I", _MAGIC): order for order in "<>"}
_HEADER_SIZE = 40
_LOAD, _MOVE, _LINES = 0, 1, 2
_COUNTS_TICKS = 1
# Until Linux 5.8 perf needed lines this far after their code, and V8 and LLVM still put them there.
_LINE_SKEW = 0x40
# In a header's spare word, this says that the file's lines have no such skew.
_EXACT_LINES = 1
_LARGEST_RECORD = 1 << 26


class Line(NamedTuple):
    """The source of a function's code from `offset` on."""

    offset: int
    line: int
    discriminator: int
    file: bytes


class Function(NamedTuple):
    """Some generated code. Only jitdump gives its bytes, its lines, and when it was loaded."""

    start: int
    size: int
    name: bytes
    code: bytes = b""
    time: int = 0
    lines: tuple[Line, ...] = ()


class Reuse(Mapping):
    """A mapping that no recording holds: it says that a function has taken another's place.

    `generation` is the number of that function's layer.
    """


def perf_map_path(pid: int) -> str:
    """Where a runtime writes its map, and so what a process's generated code is called."""
    return f"/tmp/perf-{pid}.map"


def read_perf_map(file: BinaryIO, name: str) -> Iterator[Function]:
    strange = []
    # `read` sets aside all that it is asked for.
    size = min(os.fstat(file.fileno()).st_size, _LARGEST_MAP)
    lines = file.read(size).removeprefix(b"\xef\xbb\xbf").splitlines(keepends=True)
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


def read_jitdump(file: BinaryIO, name: str) -> list[Function]:
    """Each function as it is loaded or moved. A last record that is not whole is being written."""
    header = file.read(_HEADER_SIZE)
    order = _ORDERS.get(header[:4])
    if order is None or len(header) < _HEADER_SIZE:
        warn(f"{name} is not a jitdump file, so generated code may lack names")
        return []
    at, spare, flags = struct.unpack_from(f"{order}8xI4xI12xQ", header)
    at = max(at, _HEADER_SIZE)
    functions: list[Function] = []
    loaded: dict[int, Function] = {}
    lines: dict[int, bytes] = {}
    try:
        while file.seek(at) and len(prefix := file.read(16)) == 16:
            kind, size, time = struct.unpack(f"{order}IIQ", prefix)
            if not 16 <= size <= _LARGEST_RECORD:
                raise struct.error
            body = file.read(size - 16) if kind <= _LINES else b""
            if kind <= _LINES and len(body) < size - 16:
                break
            # A processor's ticks cannot be compared with a recording's times.
            time = 0 if flags & _COUNTS_TICKS else time
            if kind == _LOAD:
                start, length, index = struct.unpack_from(f"{order}16x3Q", body)
                symbol, _, rest = body[40:].partition(b"\0")
                # Any padding lies between the name and the code, as perf reads it.
                code = rest[len(rest) - length :] if length <= len(rest) else b""
                function = Function(start, length, symbol, code, time)
                if start in lines:
                    function = function._replace(lines=_lines(lines.pop(start), order, function))
                loaded[index] = function
                functions.append(function)
            elif kind == _MOVE:
                start, _, index = struct.unpack_from(f"{order}24x3Q", body)
                if index in loaded:
                    functions.append(loaded[index]._replace(start=start, time=time))
            elif kind == _LINES:
                lines[struct.unpack_from(f"{order}Q", body)[0]] = body
            at += size
    except struct.error:
        warn(f"{name} is damaged at offset {at}, so later generated code has no names")
    return functions if spare == _EXACT_LINES else _without_skew(functions)


def _lines(body: bytes, order: str, function: Function) -> tuple[Line, ...]:
    """None at all, unless each lies in the function."""
    (count,) = struct.unpack_from(f"{order}8xQ", body)
    # Node.js 20 writes freed memory in place of a script's path, which the function's name has.
    place = function.name.rpartition(b" ")[2].rsplit(b":", 2)
    script = place[0] if len(place) == 3 else b""
    is_all_script = script and 0 <= len(body) - 16 - count * (17 + len(script)) < 8
    lines, at, file = [], 16, b""
    for _ in range(count):
        end = at + 16 + len(script) if is_all_script else body.find(b"\0", at + 16)
        if end < 0:
            return ()
        address, line, discriminator = struct.unpack_from(f"{order}QII", body, at)
        if not 0 <= address - function.start <= function.size + _LINE_SKEW:
            return ()
        # This one byte stands for the file before.
        if (given := body[at + 16 : end]) not in (b"\xff", file):
            file = script if is_all_script and re.search(rb"[\0-\x1f\x7f-\xff]", given) else given
        lines.append(Line(address - function.start, line, discriminator, file))
        at = end + 1
    return tuple(sorted(lines, key=itemgetter(0)))


def _without_skew(functions: list[Function]) -> list[Function]:
    """A file does not say that it has the skew, but then no function starts with a line."""
    if any(each.lines and each.lines[0].offset < _LINE_SKEW for each in functions):
        return functions
    moved = cache(lambda lines: tuple(Line(at - _LINE_SKEW, *rest) for at, *rest in lines))
    return [each._replace(lines=moved(each.lines)) if each.lines else each for each in functions]


def as_jitdump(functions: Iterable[Function]) -> bytes:
    """What `read_jitdump` reads. A function whose bytes are not known has none after its name."""
    parts = [struct.pack("<3I4xI20x", _MAGIC, 1, _HEADER_SIZE, _EXACT_LINES)]
    for index, (start, size, name, code, time, lines) in enumerate(functions):
        if lines:
            body = struct.pack("<2Q", start, len(lines)) + b"".join(
                struct.pack("<QII", (start + offset) % 2**64, line, discriminator) + file + b"\0"
                for offset, line, discriminator, file in lines
            )
            parts += struct.pack("<IIQ", _LINES, 16 + len(body), time), body
        body = struct.pack("<8x4Q", start, start, size, index)
        body += name.partition(b"\0")[0] + b"\0" + code
        parts += struct.pack("<IIQ", _LOAD, 16 + len(body), time), body
    return b"".join(parts)


def layers(functions: Iterable[Function]) -> list[list[Function]]:
    """Runtimes reuse memory. Each function is in a later layer than all those that it replaced."""
    found: list[list[Function]] = [[]]
    # From each of these addresses up to the next, so many layers have been used.
    edges, depths = [0], [0]
    for function in functions:
        start, end = function.start, function.start + function.size
        first, last = bisect_right(edges, start) - 1, bisect_left(edges, end)
        depth, beyond = max(depths[first:last]), depths[bisect_right(edges, end) - 1]
        span = slice(bisect_left(edges, start), bisect_right(edges, end))
        edges[span], depths[span] = (start, end), (depth + 1, beyond)
        if depth == len(found):
            found.append([])
        found[depth].append(function)
    return found


def standing(functions: Iterable[Function]) -> list[Function]:
    """The functions that no later one covers, by address."""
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

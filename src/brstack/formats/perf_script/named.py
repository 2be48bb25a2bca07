"""Reads `brstacksym` entries. They have names but no addresses, so addresses are made up."""

import os
import re
from collections.abc import Callable, Iterator
from functools import lru_cache

from brstack.formats.perf_script.lines import IP_COLUMN
from brstack.model.events import Mapping
from brstack.model.runs import ENTRY

_TAIL = re.compile(rb"(/(?:[PM]N?|-)/[X-]/[A-]/\d+(?:/[^ ]*)?)(?: +|$)")
_OFFSET_OR_UNKNOWN = re.compile(rb"\+0x([0-9a-f]{1,16})|\[unknown\]")
_END_OF_SOURCE = re.compile(rb"(?:\+0x[0-9a-f]+|\[unknown\])(?: ?\(.{0,4096}?\))?/")
# Up to the last field that ends in a space: an event, a time, a cpu, a period, a task or a name.
_FIELDS_BEFORE = re.compile(
    rb"(?:.{0,64}?(?: |^)(?:-?\d+(?:/-?\d+ *)?|\[-?\d+\]|[^ ]+:) (?: *(?:\d+|\[-?\d+\]|[^ ]+:) )*"
    rb"|(?= +\S).{16} )?"
)
_IP = re.compile(IP_COLUMN + rb"(?![^ ]*: )")
_LAST_TID = re.compile(rb"\d/(-?\d{1,4})\Z")
_PLACE_OF_IP = re.compile(
    rb"(?: [^/]{1,4096}?)?? \((?:/[^()]*(?:\(deleted\))?|\[[^\]]*\])\)(?!/)"
    rb"| \[unknown\]| [^/]{1,4096}?\+0x[0-9a-f]+(?=[^/]*(?:\+0x|\[unknown))"
)
# Each function gets this much room, in a range that no processor maps.
_ROOM = 1 << 32
_FIRST_ADDRESS = 1 << 62
_UNKNOWN = b"[unknown]"
_LONGEST_NAME = 1 << 16


def has_named_entries(line: bytes) -> bool:
    return bool(_TAIL.search(line))


class NamedEntries:
    """Parses the `brstacksym` field, and gives each function that it names a mapping."""

    def __init__(self, flags_of: Callable[[bytes], int]) -> None:
        self._flags_of = flags_of
        self._functions: dict[tuple[bytes, bytes], int] = {}
        self._mapped: set[tuple[int, tuple[bytes, bytes]]] = set()
        self._entry = lru_cache(maxsize=1 << 16)(self._read_entry)

    def read(self, text: bytes, pid: int) -> tuple[bytes, list[Mapping]] | None:
        """The entries, oldest first, and the mappings that the process needs for them."""
        *parts, rest = _TAIL.split(text)
        entries: list[bytes] = []
        mappings: list[Mapping] = []
        for ends, tail in zip(parts[::2], parts[1::2], strict=True):
            found = self._entry(ends, tail)
            if found is None:
                return None
            entries.append(found[0])
            for function in found[1]:
                if (pid, function) not in self._mapped:
                    mappings += self._map(pid, function)
        return None if rest.strip() else (b"".join(reversed(entries)), mappings)

    def _read_entry(
        self, ends: bytes, tail: bytes
    ) -> tuple[bytes, tuple[tuple[bytes, bytes], ...]] | None:
        middle = _END_OF_SOURCE.search(ends, 0, _LONGEST_NAME)
        if not middle:
            return None
        addresses, functions = [], []
        for end in ends[: middle.end() - 1], ends[middle.end() :]:
            match = _OFFSET_OR_UNKNOWN.search(end)
            if not match:
                return None
            function = end[: match.start()], end[match.end() :].strip()[1:-1] or _UNKNOWN
            place = self._functions.setdefault(function, len(self._functions))
            # perf can print a wrapped, negative offset after a PLT stub's name.
            offset = int(match[1] or b"0", 16)
            addresses.append(_FIRST_ADDRESS + place * _ROOM + (offset if offset < _ROOM else 0))
            functions.append(function)
        return ENTRY.pack(*addresses, self._flags_of(tail)), tuple(functions)

    def _map(self, pid: int, function: tuple[bytes, bytes]) -> Iterator[Mapping]:
        self._mapped.add((pid, function))
        symbol, path = map(os.fsdecode, function)
        if symbol or function[1] != _UNKNOWN:
            start = _FIRST_ADDRESS + self._functions[function] * _ROOM
            yield Mapping(0, pid, pid, start, _ROOM, 0, path, symbol=symbol or "[unknown]")


def split_first_name(line: bytes) -> tuple[bytes, bytes]:
    """Parts a line's first fields from its entries, which perf joins on with no space."""
    first_name = _OFFSET_OR_UNKNOWN.search(line, 0, _LONGEST_NAME)
    limit = first_name.start() if first_name else 0
    if ip := _IP.search(line, 0, limit):
        # The search began in the spaces that end the field before, and a tid is padded to five.
        tid = _LAST_TID.search(line, 0, ip.start())
        end = ip.end() + bool(ip.start()) + (5 - len(tid[1]) if tid else 0)
        place = _PLACE_OF_IP.match(line, end, end + _LONGEST_NAME)
        return line[:end], line[place.end() if place else end :].lstrip()
    fields = _FIELDS_BEFORE.match(line, 0, limit)
    at = fields.end() if fields else 0
    return line[:at], line[at:].lstrip()

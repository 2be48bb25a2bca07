"""Reads `brstacksym` entries. They have names but no addresses, so addresses are made up."""

import os
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate

from brstack.formats.perf_script.lines import COMM_COLUMN, IP_COLUMN
from brstack.model.events import Mapping
from brstack.model.runs import ENTRY

_TAIL = re.compile(rb"(/(?:[PM]N?|-)/[X-]/[A-]/\d+(?:/[^ ]*)?)(?: +|$)")
_OFFSET = rb"(?:\+0x([0-9a-f]{1,16})|\[unknown\])"
# A name ends at its offset, which a path, a slash or nothing follows.
_END_OF_NAME = re.compile(_OFFSET + rb"(?:( ?\()|(?=/|\Z))")
_END_OF_BARE_NAME = re.compile(_OFFSET + rb"()(?=/|\Z)")
# Up to the last field that ends in a space: an event, a time, a cpu, a period, a task or a name.
_FIELDS_BEFORE = re.compile(
    rb"(?:.{0,64}?(?: |^)(?:-?\d+(?:/-?\d+ *)?|\[-?\d+\]|[^ ]+:) (?: *(?:\d+|\[-?\d+\]|[^ ]+:) )*"
    rb"|(?= +\S).{16} )?"
)
_IP = re.compile(IP_COLUMN + rb"(?![^ ]*: )")
_LAST_TID = re.compile(rb"\d/(-?\d{1,4})\Z")
_FIELDS_AFTER_COMM = re.compile(rb"(?: *(?:-?\d+(?:/-?\d+ *)?|\[-?\d+\]|[^ ]+:) )*")
_PATH_OF_IP = re.compile(rb" \([/\[]")
_OFFSET_OF_IP = re.compile(rb"\+0x[0-9a-f]+")
_BRACKET = re.compile(rb"[()]")
_MOST_BRACKETS = 64
_LONGEST_JOINED = 4096
# Each function gets this much room, in a range that no processor maps.
_ROOM = 1 << 32
_FIRST_ADDRESS = 1 << 62
_UNKNOWN = b"[unknown]"
_LONGEST_NAME = 1 << 16

_End = tuple[bytes, int, bytes]


def has_named_entries(line: bytes) -> bool:
    return bool(_TAIL.search(line))


class NamedEntries:
    """Parses the `brstacksym` field, and gives each function that it names a mapping."""

    def __init__(self, flags_of: Callable[[bytes], int]) -> None:
        self._flags_of = flags_of
        self._functions: dict[tuple[bytes, bytes], int] = {}
        self._names = {b""}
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

    def split_first_name(self, line: bytes) -> tuple[bytes, bytes]:
        """Parts a line's first fields from its entries, which perf joins on with no space."""
        comm = COMM_COLUMN.match(line)
        begin = comm.end() if comm else 0
        first_name = _END_OF_NAME.search(line, begin, _LONGEST_NAME)
        limit = first_name.start() if first_name else 0
        if ip := _IP.search(line, max(begin - 1, 0), limit):
            # The search began in the spaces that end the field before, and a tid is padded to five.
            tid = _LAST_TID.search(line, 0, ip.start())
            end = ip.end() + bool(ip.start()) + (5 - len(tid[1]) if tid else 0)
            return line[:end], self._without_place(line[end:]).lstrip()
        fields = (_FIELDS_AFTER_COMM if comm else _FIELDS_BEFORE).match(line, begin, limit)
        at = fields.end() if fields else 0
        return line[:at], line[at:].lstrip()

    def _without_place(self, text: bytes) -> bytes:
        """Takes off the symbol and the path of a sample's own address, if they were printed."""
        if not text.startswith(b" "):
            return text
        newest, *older = _TAIL.split(text)[::2]
        if newest.endswith(b")"):
            path = _PATH_OF_IP.search(newest)
            return text[_end_of_path(newest, path.end(), b"") or 0 :] if path else text
        if text.startswith(b" " + _UNKNOWN) and not text.startswith(b"/", 1 + len(_UNKNOWN)):
            return text[1 + len(_UNKNOWN) :]
        pair = _split_ends(newest[1:])
        if not pair or len(pair[0][0]) > _LONGEST_JOINED:
            return text
        # Two names are joined. Each is likely to be one that the other entries give by itself.
        self._names.add(pair[1][0])
        for ends in older:
            self._entry(ends, b"")
        return text[1 + self._joint(pair[0][0]) :]

    def _joint(self, joined: bytes) -> int:
        """Where `NAME` or `NAME+0xOFFSET` ends, and another name starts."""
        offset = _OFFSET_OF_IP.search(joined)
        places = (
            range(offset.start() + 4, offset.end() + 1) if offset else range(1, len(joined) + 1)
        )

        def fit(at: int) -> tuple[bool, bool, int]:
            is_first_known = not offset and joined[:at] in self._names
            is_second_known = joined[at:] in self._names and bool(joined[at:] or is_first_known)
            return is_second_known, is_first_known, at if offset and not is_second_known else -at

        best = max(places, key=fit, default=0)
        return best if offset or any(fit(best)[:2]) else 0

    def _read_entry(
        self, ends: bytes, tail: bytes
    ) -> tuple[bytes, tuple[tuple[bytes, bytes], ...]] | None:
        pair = _split_ends(ends)
        if not pair:
            return None
        addresses, functions = [], []
        for name, offset, path in pair:
            function = name, path or _UNKNOWN
            self._names.add(name)
            place = self._functions.setdefault(function, len(self._functions))
            # perf can print a wrapped, negative offset after a PLT stub's name.
            addresses.append(_FIRST_ADDRESS + place * _ROOM + (offset if offset < _ROOM else 0))
            functions.append(function)
        return ENTRY.pack(*addresses, self._flags_of(tail)), tuple(functions)

    def _map(self, pid: int, function: tuple[bytes, bytes]) -> Iterator[Mapping]:
        self._mapped.add((pid, function))
        symbol, path = map(os.fsdecode, function)
        if symbol or function[1] != _UNKNOWN:
            start = _FIRST_ADDRESS + self._functions[function] * _ROOM
            yield Mapping(0, pid, pid, start, _ROOM, 0, path, symbol=symbol or "[unknown]")


def _split_ends(ends: bytes) -> tuple[_End, _End] | None:
    """The name, offset and path of an entry's source and of its target."""
    end_of_name = _END_OF_NAME if ends.endswith(b")") else _END_OF_BARE_NAME
    source = end_of_name.search(ends, 0, _LONGEST_NAME)
    if not source:
        return None
    middle = _end_of_path(ends, source.end(), b"/") if source[2] else source.end()
    target = middle and end_of_name.search(ends, middle + 1)
    if (
        not middle
        or not target
        or not (ends.endswith(b")") if target[2] else target.end() == len(ends))
    ):
        return None
    return (
        (ends[: source.start()], int(source[1] or b"0", 16), ends[source.end() : middle - 1]),
        (ends[middle + 1 : target.start()], int(target[1] or b"0", 16), ends[target.end() : -1]),
    )


def _end_of_path(text: bytes, start: int, separator: bytes) -> int | None:
    """Just after the bracket that closes a path, which a separator and then a name follow.

    A path may hold any brackets, but a name's are paired.
    """
    first = None
    for _ in range(_MOST_BRACKETS):
        start = text.find(b")" + separator, start) + 1
        name = start and _END_OF_NAME.search(text, start + len(separator))
        if not name:
            break
        first = first or start
        depths = list(
            accumulate(
                1 if each == b"(" else -1 for each in _BRACKET.findall(text, start, name.start())
            )
        )
        if not depths or (min(depths) >= 0 and not depths[-1]):
            return start
    return first

"""Reads and writes the file that `merge` and `count` make. docs/formats.md gives its layout."""

import os
import struct
import sys
import zlib
from array import array
from itertools import accumulate, pairwise
from typing import NamedTuple

from brstack.formats.expansion import HELD
from brstack.formats.whole_file import check_writable
from brstack.model.binary import Binary, Stamp
from brstack.model.errors import FormatError, UsageError
from brstack.profile.counts import COLUMNS, EXECUTED, KEY, FunctionNames, Profile
from brstack.util.rows import ALL_BITS, Columns, Rows

MAGIC = b"BRSTPROF"
VERSION = 2

# The magic, the version, the checksum of all that follows, and the size of the JSON header.
_PREAMBLE = struct.Struct("<8sIIQ")
# The header has a value for each recording in the sum.
_MOST_VALUES = 1 << 23
_LONGEST_NAME = 1 << 24
_FUNCTION = ("binary", "start", "size")
# What follows the header: the key that counts each part's items, and the size of one.
_PARTS = (
    ("traces", 8 * len(COLUMNS)),
    ("executed", 8 * len(EXECUTED)),
    ("functions", 8 * len(_FUNCTION)),
    ("names", 1),
)


class MergedProfile(NamedTuple):
    """What such a file holds.

    `recordings` holds a fingerprint of each recording in the sum, so none is added twice.
    """

    profile: Profile
    recordings: tuple[str, ...]


def version_of(profile: Profile) -> int:
    """The oldest version that can hold it: only a count needs the second."""
    return 1 if profile.executed is None else 2


def is_profile_file(path: str) -> bool:
    if path == "-" or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def check_replaceable(path: str) -> None:
    """Refuses, before the work, an output that cannot be written or holds something else."""
    if path == "-" and os.isatty(1):
        raise UsageError("will not write a profile to a terminal: redirect the output")
    check_writable(path)
    if os.path.isfile(path) and os.path.getsize(path) and not is_profile_file(path):
        raise UsageError(f"will not replace {path}, which is not a merged profile or a count")


def encode(merged: MergedProfile) -> bytes:
    import json

    import zstandard

    profile = merged.profile
    header = {
        "samples": profile.samples,
        "branches": profile.branches,
        "contiguous": profile.contiguous,
        "exact": profile.is_exact,
        "short": profile.is_short,
        "traces": len(profile.edges),
        "binaries": list(map(_fields, profile.binaries)),
        "recordings": merged.recordings,
    }
    if profile.executed is None:
        parts = [_little_endian(profile.edges.sorted(*KEY).data)]
    else:
        # The user is waiting for a count's file, so its rows stay as they come.
        functions, names = _flattened(profile)
        tables = profile.edges, profile.executed, functions
        parts = [*(_little_endian(table.data) for table in tables), bytearray(names)]
        header |= {"executed": len(tables[1]), "functions": len(functions), "names": len(names)}
    size = sum(map(len, parts))
    is_large = profile.executed is not None and size > 8 << 20
    settings = zstandard.ZstdCompressor(level=1 if is_large else 3, threads=-1 if is_large else 0)
    packer = settings.compressobj(size)
    text = json.dumps(header).encode()
    body = b"".join([text, *map(packer.compress, parts), packer.flush()])
    return _PREAMBLE.pack(MAGIC, version_of(profile), zlib.crc32(body), len(text)) + body


def read_profile_file(path: str) -> MergedProfile:
    import zstandard

    from brstack.formats.json_text import load

    with open(path, "rb") as file:
        preamble, body = file.read(_PREAMBLE.size), file.read()
    _, version, checksum, size = _PREAMBLE.unpack(preamble.ljust(_PREAMBLE.size, b"\0"))
    if version > VERSION:
        raise FormatError(
            f"{path} is a version {version} profile, and this brstack reads up to version "
            f"{VERSION}: upgrade it"
        )
    try:
        if zlib.crc32(body) != checksum:
            raise ValueError("its checksum is wrong, so it was cut short or altered")
        header = load(body[:size], path, _MOST_VALUES)
        binaries = tuple(map(_binary, header["binaries"]))
        is_count = version > 1
        sizes = [_number(header[key]) * size for key, size in _PARTS[: None if is_count else 1]]
        expected = sum(sizes)
        HELD.check(len(body), expected, path)
        data = bytearray()
        with zstandard.ZstdDecompressor().stream_reader(body[size:]) as stream:
            while len(data) <= expected and (block := stream.read(1 << 20)):
                data += block
        if len(data) != expected:
            raise ValueError("its table is not of the stated size")
        rest = [data[start:end] for start, end in pairwise(accumulate(sizes))]
        del data[sizes[0] :]
        edges = _table(COLUMNS, data, binaries)
        totals = _number(header["samples"]), _number(header["branches"])
        profile = Profile(binaries, edges, *totals, bool(header["contiguous"]))
        is_exact, is_short = bool(header.get("exact")), bool(header.get("short"))
        profile = profile._replace(is_exact=is_exact, is_short=is_short)
        if is_count:
            names = _names(_table(_FUNCTION, rest[1], binaries), bytes(rest[2]), binaries)
            profile = profile._replace(executed=_table(EXECUTED, rest[0], binaries), names=names)
        return MergedProfile(profile, tuple(map(str, header["recordings"])))
    except (ValueError, TypeError, KeyError, zstandard.ZstdError) as error:
        raise FormatError(f"{path} is a damaged profile: {error}") from None


def _table(columns: Columns, data: bytearray, binaries: tuple[Binary, ...]) -> Rows:
    table = Rows(columns, _little_endian(data))
    numbers = table[tuple(name for name in columns if name.endswith("binary"))]
    strays = numbers.between(len(binaries), ALL_BITS)
    if any(map(strays.total, strays.columns)) or not binaries:
        raise ValueError("its table names a binary that it does not list")
    return table


def _flattened(profile: Profile) -> tuple[Rows, bytes]:
    words: list[int] = []
    names = []
    for number, binary in enumerate(profile.binaries):
        for start, (size, name) in sorted((profile.names or {}).get(binary.identity, {}).items()):
            words += number, start, size
            names.append(name + b"\0")
    return Rows.of(words, _FUNCTION), b"".join(names)


def _names(functions: Rows, text: bytes, binaries: tuple[Binary, ...]) -> FunctionNames:
    if text.count(b"\0") != len(functions):
        raise ValueError("its functions and their names do not match")
    names: FunctionNames = {}
    identities = [binary.identity for binary in binaries]
    for (number, start, size), name in zip(functions, text.split(b"\0"), strict=False):
        names.setdefault(identities[number], {})[start] = size, name
    return names


def _fields(binary: Binary) -> dict[str, object]:
    fields = binary._asdict() | {"build_id": binary.build_id.hex()}
    del fields["checksum"], fields["stamp"], fields["version"]
    if binary.version:
        fields["version"] = binary.version
    return fields | {"checksum": binary.checksum.hex()} if binary.checksum else fields


def _binary(fields: dict[str, object]) -> Binary:
    from brstack.formats.json_text import as_name

    binary = Binary(
        bytes.fromhex(str(fields["build_id"])),
        as_name(fields["path"], _LONGEST_NAME),
        bool(fields["in_kernel"]),
        bool(fields["deleted"]),
        _number(fields["base"]),
        as_name(fields["symbol"], _LONGEST_NAME),
        bytes.fromhex(str(fields.get("checksum", ""))),
        version=_number(fields.get("version", 0)),
    )
    # An empty stamp says that nothing is left to check the file by.
    is_doubtful = binary.path.startswith("/") and not (binary.build_id or binary.checksum)
    return binary._replace(stamp=Stamp()) if is_doubtful else binary


def _number(value: object) -> int:
    if not isinstance(value, int) or not 0 <= value <= ALL_BITS:
        raise ValueError("its header holds a bad number")
    return value


def _little_endian(data: bytearray) -> bytearray:
    if sys.byteorder == "little":
        return data
    words = array("Q", data)
    words.byteswap()
    return bytearray(words)

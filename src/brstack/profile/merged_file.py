"""Reads and writes the file that `merge` and `count` make. docs/formats.md gives its layout."""

import os
import struct
import sys
import zlib
from array import array
from typing import NamedTuple

from brstack.formats.expansion import HELD
from brstack.model.binary import Binary
from brstack.model.errors import FormatError
from brstack.profile.counts import COLUMNS, EXECUTED, KEY, Profile
from brstack.util.rows import ALL_BITS, Rows

MAGIC = b"BRSTPROF"
VERSION = 2

# The magic, the version, the checksum of all that follows, and the size of the JSON header.
_PREAMBLE = struct.Struct("<8sIIQ")
# The header has a value for each recording in the sum.
_MOST_VALUES = 1 << 23
_LONGEST_NAME = 1 << 24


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
    tables = profile.edges.sorted(*KEY).data
    if profile.executed is not None:
        header["executed"] = len(profile.executed)
        tables = tables + profile.executed.sorted("binary", "start").data
    text = json.dumps(header).encode()
    body = text + zstandard.compress(_little_endian(tables))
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
        edges_size = _number(header["traces"]) * len(COLUMNS) * 8
        is_count = version > 1
        expected = edges_size + (_number(header["executed"]) * len(EXECUTED) * 8 if is_count else 0)
        HELD.check(len(body), expected, path)
        data = bytearray()
        with zstandard.ZstdDecompressor().stream_reader(body[size:]) as stream:
            while len(data) <= expected and (block := stream.read(1 << 20)):
                data += block
        if len(data) != expected:
            raise ValueError("its table is not of the stated size")
        executed = Rows(EXECUTED, _little_endian(data[edges_size:]))
        del data[edges_size:]
        edges = Rows(COLUMNS, _little_endian(data))
        for numbers in edges["source_binary", "target_binary"], executed["binary"]:
            strays = numbers.between(len(binaries), ALL_BITS)
            if any(map(strays.total, strays.columns)) or not binaries:
                raise ValueError("its table names a binary that it does not list")
        totals = _number(header["samples"]), _number(header["branches"])
        profile = Profile(binaries, edges, *totals, bool(header["contiguous"]))
        profile = profile._replace(
            is_exact=bool(header.get("exact")),
            is_short=bool(header.get("short")),
            executed=executed if is_count else None,
        )
        return MergedProfile(profile, tuple(map(str, header["recordings"])))
    except (ValueError, TypeError, KeyError, zstandard.ZstdError) as error:
        raise FormatError(f"{path} is a damaged profile: {error}") from None


def _fields(binary: Binary) -> dict[str, object]:
    fields = binary._asdict() | {"build_id": binary.build_id.hex()}
    del fields["checksum"]
    return fields | {"checksum": binary.checksum.hex()} if binary.checksum else fields


def _binary(fields: dict[str, object]) -> Binary:
    from brstack.formats.json_text import as_name

    return Binary(
        bytes.fromhex(str(fields["build_id"])),
        as_name(fields["path"], _LONGEST_NAME),
        bool(fields["in_kernel"]),
        bool(fields["deleted"]),
        _number(fields["base"]),
        as_name(fields["symbol"], _LONGEST_NAME),
        bytes.fromhex(str(fields.get("checksum", ""))),
    )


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

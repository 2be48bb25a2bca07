"""Keeps a decompressed copy of a large file's DWARF, which commands then map and barely touch.

libdw would decompress it into memory, whole, for every command.
"""

import mmap
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import BinaryIO, NamedTuple

from brstack.model.errors import FormatError
from brstack.symbols import build_id_cache
from brstack.symbols.elf import Elf, Section, open_regular

SHF_COMPRESSED = 0x800
_ZLIB, _ZSTD = 1, 2
# Below this many bytes, libdw takes under 0.2 s.
_LEAST_SIZE = 32 << 20
_STEP, _MOST_WAITING = 1 << 18, 32


class _Part(NamedTuple):
    """A compressed section, whose stream starts at `offset`. It has `size` bytes at `place`."""

    method: int
    offset: int
    size: int
    place: int


def unpacked_sections(elf: Elf, names: Iterable[str]) -> dict[int, memoryview]:
    """By section number. Empty if they are small or damaged, or the cache cannot take them."""
    parts, total = {}, 0
    for number, section in enumerate(elf.sections):
        if section.name in names and (part := _part(elf, section, total)):
            parts[number] = part
            total += part.size
    if total < _LEAST_SIZE:
        return {}
    from hashlib import blake2b

    with suppress(OSError, FormatError):
        status = os.stat(elf.name)
        # Tools such as dwz rewrite a debug file, and leave its build id as it was.
        version = elf.build_id, status.st_size, status.st_mtime_ns, list(parts.values())
        key = blake2b(repr(version).encode(), digest_size=20).digest()
        fill = partial(_unpack, elf.name, sorted(parts.values(), key=lambda part: -part.size))
        with open_regular(build_id_cache.derived_file("[dwarf]", key, total, fill)) as file:
            whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return {number: whole[part.place :][: part.size] for number, part in parts.items()}
    return {}


def _part(elf: Elf, section: Section, place: int) -> _Part | None:
    layout, skip = ("I4xQ", 24) if elf.is_64_bit else ("II", 12)
    if section.flags & SHF_COMPRESSED:
        for method, size in elf.rows(layout, section.offset, 1):
            if method in (_ZLIB, _ZSTD) and size:
                return _Part(method, section.offset + skip, size, place)
    return None


def _unpack(source: str, parts: list[_Part], output: BinaryIO) -> None:
    """A stream cannot be divided. So a second thread writes it, and does the other sections."""
    from concurrent.futures import Future, ThreadPoolExecutor

    def write(place: int, piece: bytes) -> None:
        if os.pwrite(output.fileno(), piece, place) != len(piece):
            raise FormatError("its disk is full")

    def copy(others: list[_Part]) -> None:
        for place, piece in chain.from_iterable(_pieces(source, part) for part in others):
            write(place, piece)

    with ThreadPoolExecutor(2) as pool:
        rest = pool.submit(copy, parts[1:])
        writes: deque[Future[None]] = deque()
        for place, piece in _pieces(source, parts[0]):
            writes.append(pool.submit(write, place, piece))
            if len(writes) > _MOST_WAITING:
                writes.popleft().result()
        for each in *writes, rest:
            each.result()


def _pieces(source: str, part: _Part) -> Iterator[tuple[int, bytes]]:
    """Raises FormatError unless they add up to the stated size."""
    place, end = part.place, part.place + part.size
    with open_regular(source) as file:
        file.seek(part.offset)
        for piece in _inflated(file) if part.method == _ZLIB else _from_zstd(file, part.size):
            if place + len(piece) > end:
                break
            yield place, piece
            place += len(piece)
    if place != end:
        raise FormatError(f"{source} has a damaged section")


def _inflated(file: BinaryIO) -> Iterator[bytes]:
    from zlib_ng import zlib_ng  # nearly twice as fast as zlib

    inflater = zlib_ng.decompressobj()
    try:
        while not inflater.eof and (data := inflater.unconsumed_tail or file.read(_STEP // 4)):
            yield inflater.decompress(data, _STEP)
    except zlib_ng.error as error:  # type: ignore[misc]  # its stub has no class
        raise FormatError(str(error)) from None


def _from_zstd(file: BinaryIO, size: int) -> Iterator[bytes]:
    import zstandard

    stream = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    with suppress(zstandard.ZstdError):
        while size and (piece := stream.read(min(size, _STEP))):
            size -= len(piece)
            yield piece

"""The part of a profile that falls in one binary, by ELF address."""

import os
from functools import cached_property

from brstack.model.binary import Binary
from brstack.model.errors import UsageError, warn
from brstack.profile.counts import (
    COUNT,
    END,
    MISPREDICTS,
    SOURCE,
    SOURCE_BINARY,
    TARGET,
    TARGET_BINARY,
    Profile,
)
from brstack.symbols.elf import ET_EXEC, Elf
from brstack.symbols.files import canonical_id
from brstack.symbols.image import ElfImage
from brstack.symbols.options import DEFAULT_OPTIONS
from brstack.util.rows import Rows

# Stands for an address in another binary, and for the end of a range that is not known.
OUTSIDE = 0

_LISTED = 12


class BinaryCounts:
    """`traces` has rows of source, target, end, count and mispredicts. All tables are sorted."""

    def __init__(self, traces: Rows, image: ElfImage) -> None:
        self.traces = traces
        self._image = image

    @cached_property
    def edges(self) -> Rows:
        """Rows of source, target, count and mispredicts."""
        return self.traces.select(0, 1, 3, 4).summed(2)

    @cached_property
    def ranges(self) -> Rows:
        """Rows of start, end (which is included) and count."""
        ended = self.traces.where(self.traces.select(2))
        return ended.select(1, 2, 3).summed(2).sorted(0, 1)

    @property
    def branches(self) -> int:
        return self.traces.total(3)

    def functions(self, addresses: Rows) -> Rows:
        """For each ELF address, a number for the symbol that holds it, or 0."""
        back = Rows.of(
            (
                word % 2**64
                for start, size, shift in self._image.spans
                for word in (start + shift, size, -shift)
            ),
            3,
        )
        return self._image.symbols.find_all(addresses.shifted(back)).masked(addresses)


def counts_in(profile: Profile, path: str | os.PathLike[str]) -> BinaryCounts:
    """Matches by build id, and by name only where the recording holds no id."""
    with Elf.open(path) as elf:
        image = ElfImage(Binary(canonical_id(elf.build_id), os.path.abspath(path)), DEFAULT_OPTIONS)
        if len(profile.binaries) == 1 and elf.kind == ET_EXEC:
            # With no mappings at all, the addresses can only be a fixed-address program's own.
            number = 0
            spans = Rows.of((n for s in elf.segments for n in (s.address, s.file_size, 0)), 3)
        else:
            number, spans = _find(profile, image.binary), image.spans
    traces = profile.traces
    traces = traces.where(traces.select(SOURCE_BINARY, TARGET_BINARY).between(number, number))

    def addresses(binary: int, *columns: int) -> Rows:
        inside = traces.select(binary).between(number, number)
        return traces.select(*columns).shifted(spans).masked(inside)

    sources, targets = addresses(SOURCE_BINARY, SOURCE), addresses(TARGET_BINARY, TARGET, END)
    targets = targets.masked(targets.select(0))
    rows = Rows.join(sources, targets, traces.select(COUNT, MISPREDICTS))
    return BinaryCounts(rows.where(rows.select(0, 1)).summed(3).sorted(0, 1, 2), image)


def _find(profile: Profile, wanted: Binary) -> int:
    binaries = {n: binary for n, binary in enumerate(profile.binaries) if not binary.symbol}
    for number, binary in binaries.items():
        if wanted.build_id and binary.build_id == wanted.build_id and not binary.in_kernel:
            if any(not other.build_id and other.path == binary.path for other in profile.binaries):
                warn(f"left out the recordings that hold no build id for {binary.path}")
            return number
    paths = {wanted.path, os.path.realpath(wanted.path)}
    names = set(map(os.path.basename, paths))
    namesakes = {n: b for n, b in binaries.items() if b.path in paths} or {
        n: b for n, b in binaries.items() if os.path.basename(b.path) in names
    }
    unidentified = [n for n, b in namesakes.items() if not b.build_id and not b.deleted]
    if len(unidentified) == 1:
        return unidentified[0]
    for binary in namesakes.values():
        if binary.build_id and not binary.in_kernel:
            raise UsageError(
                f"{wanted.path} is another build: the recording wants build id "
                f"{binary.build_id.hex()}, and this file has {wanted.build_id.hex() or 'none'}"
            )
    if len(binaries) < len(profile.binaries):
        raise UsageError("the recording has names but no addresses: print it with `-F brstack`")
    raise UsageError(f"{wanted.path} is not in the recording, {_contents(profile)}")


def _contents(profile: Profile) -> str:
    busiest = profile.traces.select(TARGET_BINARY, COUNT).summed(1).sorted(1, descending=True)
    paths = [profile.binaries[number].path for number, _ in busiest if number]
    if not paths:
        return "whose branches fall in no mapped file"
    more = f" and {len(paths) - _LISTED} more" if len(paths) > _LISTED else ""
    return f"whose branches fall in {', '.join(paths[:_LISTED])}{more}"

"""The part of a profile that falls in one binary, by ELF address."""

import os
from functools import cached_property

from brstack.model.binary import Binary
from brstack.model.branch import CALLS
from brstack.model.errors import UsageError, warn
from brstack.profile.counts import Profile, were_recorded
from brstack.symbols.checksum import checksum
from brstack.symbols.elf import ET_EXEC, Elf
from brstack.symbols.files import canonical_id
from brstack.symbols.image import ElfImage
from brstack.symbols.options import DEFAULT_OPTIONS
from brstack.util.rows import Rows, shift_table

# Stands for an address in another binary, and for the end of a range that is not known.
OUTSIDE = 0

_LISTED = 12


class BinaryCounts:
    """One binary's share of a profile, as optimisers want it. Every table is sorted."""

    def __init__(self, profile: Profile, number: int, shifts: Rows, image: ElfImage) -> None:
        self.binary, self.image = profile.binaries[number], image
        edges = profile.edges
        edges = edges.where(edges["source_binary", "target_binary"].equals(number))
        sources = edges["source"].shifted(shifts).masked(edges["source_binary"].equals(number))
        ends = edges["target", "end"].shifted(shifts).masked(edges["target_binary"].equals(number))
        rows = Rows.join(sources, ends.masked(ends["target"]), edges["count", "mispredicts"])
        branches = rows.where(were_recorded(edges))["source", "target", "count", "mispredicts"]
        branches = branches.where(branches["source", "target"]).summing("count", "mispredicts")
        self.edges = branches.sorted("source", "target")
        # Each range, with the source of the branch that led to it.
        ranges = rows.where(rows["end"])["source", "target", "end", "count"]
        ranges = ranges.named("source", "start", "end", "count")
        self.entered_ranges = ranges.sorted("source", "start", "end")
        self.branches = self.edges.total("count")

    @cached_property
    def ranges(self) -> Rows:
        """Each `start` and `end`, which is included, with its `count`."""
        return self.entered_ranges["start", "end", "count"].summing("count").sorted("start", "end")

    def functions(self, addresses: Rows) -> Rows:
        """For each ELF address, a number for the symbol that holds it, or 0."""
        return self.image.symbols.find_all(self.offsets(addresses)).masked(addresses)

    def offsets(self, addresses: Rows) -> Rows:
        """Each ELF address's place in the file."""
        back = shift_table((at + shift, size, -shift) for at, size, shift in self.image.shifts)
        return addresses.shifted(back)

    @cached_property
    def calls(self) -> Rows:
        """The edges that lead to a symbol's start, with the `caller`'s and the `callee`'s numbers.

        They include tail calls, but not a loop that goes back to its function's first instruction.
        """
        edges, symbols = self.edges.where(self.edges["target"]), self.image.symbols
        callers, callees = self.functions(edges["source"]), self.functions(edges["target"])
        at_start = callees.map(symbols.start).differs(self.offsets(edges["target"])).equals(0)
        calls = Rows.join(edges["source", "target", "count"], caller=callers, callee=callees)
        calls = calls.where(at_start.masked(callees))
        is_outer = calls["caller"].differs(calls["callee"])
        own = calls.where(is_outer.equals(0))
        return calls.where(is_outer) + own.where(self.types(own["source"]).map(CALLS.__contains__))

    def types(self, sources: Rows) -> Rows:
        """The `BranchType` of the instruction at each ELF address, or 0."""

        def type_at(offset: int) -> int:
            instruction = self.image.instruction(offset, "")
            return (instruction and instruction.type) or 0

        return self.offsets(sources).map(type_at).masked(sources)


def counts_in(profile: Profile, path: str | os.PathLike[str]) -> BinaryCounts:
    """Matches by build id, and by name only where the recording holds no id."""
    with Elf.open(path) as elf:
        image = ElfImage(Binary(canonical_id(elf.build_id), os.path.abspath(path)), DEFAULT_OPTIONS)
        if len(profile.binaries) == 1 and elf.kind == ET_EXEC:
            # With no mappings at all, the addresses can only be a fixed-address program's own.
            number = 0
            shifts = shift_table((s.address, s.file_size, 0) for s in elf.segments)
        else:
            number, shifts = _find(profile, image.binary, checksum(elf)), image.shifts
    return BinaryCounts(profile, number, shifts, image)


def _find(profile: Profile, wanted: Binary, wanted_checksum: bytes) -> int:
    binaries = {n: binary for n, binary in enumerate(profile.binaries) if not binary.symbol}
    for number, binary in binaries.items():
        if wanted.build_id and binary.build_id == wanted.build_id and not binary.in_kernel:
            if any(not other.build_id and other.path == binary.path for other in profile.binaries):
                warn(f"left out the recordings that hold no build id for {binary.path}")
            return number
    for number, binary in binaries.items():
        if binary.checksum == wanted_checksum:
            return number
    paths = {wanted.path, os.path.realpath(wanted.path)}
    names = set(map(os.path.basename, paths))
    namesakes = {n: b for n, b in binaries.items() if b.path in paths} or {
        n: b for n, b in binaries.items() if os.path.basename(b.path) in names
    }
    unidentified = [n for n, b in namesakes.items() if not (b.build_id or b.checksum or b.deleted)]
    if len(unidentified) == 1:
        return unidentified[0]
    for binary in namesakes.values():
        if binary.checksum:
            raise UsageError(f"{wanted.path} is another build: its code is not what was recorded")
        if binary.build_id and not binary.in_kernel:
            raise UsageError(
                f"{wanted.path} is another build: the recording wants build id "
                f"{binary.build_id.hex()}, and this file has {wanted.build_id.hex() or 'none'}"
            )
    if len(binaries) < len(profile.binaries):
        raise UsageError("the recording has names but no addresses: print it with `-F brstack`")
    raise UsageError(f"{wanted.path} is not in the recording, {_contents(profile)}")


def _contents(profile: Profile) -> str:
    busiest = profile.edges.totals_by("target_binary", "count").most_common()
    paths = [profile.binaries[number].path for number, _ in busiest if number]
    if not paths:
        return "whose branches fall in no mapped file"
    more = f" and {len(paths) - _LISTED} more" if len(paths) > _LISTED else ""
    return f"whose branches fall in {', '.join(paths[:_LISTED])}{more}"

"""Makes BOLT's profile of one binary, from runs of it or of what BOLT made of it before."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from brstack.api.export.request import ExportResult
from brstack.model.binary import Binary
from brstack.model.branch import CALLS
from brstack.model.errors import UsageError, warn
from brstack.outputs.optimisers import bolted_file, checks, text
from brstack.outputs.optimisers.bolt import Bolt
from brstack.profile.counts import Profile
from brstack.profile.one_binary import BinaryCounts, counts_in
from brstack.symbols.checksum import checksum
from brstack.symbols.elf import Elf
from brstack.symbols.files import canonical_id, has_section
from brstack.symbols.image import ElfImage
from brstack.symbols.options import SymbolOptions

# The first line of an .fdata that was mapped back.
_MAPPED_BACK = "boltedcollection"


def write_profile(
    profile: Profile, elf: Elf, bolt: Bolt, path: str, earlier: Sequence[str]
) -> tuple[list[str], ExportResult]:
    """Writes it to `path`, and gives BOLT's options for that. `earlier` may be its old outputs."""
    branches = profile.edges.totals_by("target_binary", "count")
    identity = canonical_id(elf.build_id) or checksum(elf)
    options = SymbolOptions(binaries=tuple(filter(os.path.isfile, earlier)))
    own, optimised = 0, {}
    for number, binary in enumerate(profile.binaries):
        if identity in (binary.build_id, binary.checksum):
            own += branches[number]
        elif branches[number] and _is_optimised(binary, elf, options):
            optimised[binary] = branches[number]
    is_mapped_back = sum(optimised.values()) > own
    if own and optimised:
        lesser = elf.name if is_mapped_back else ", ".join(each.path for each in optimised)
        warn(f"BOLT cannot add runs of its output to the original's, so {lesser} is left out")
    if is_mapped_back:
        files = [_file_with_map(binary, elf, options) for binary in optimised]
        parts = _write_mapped_back(profile, files, bolt, path)
    else:
        parts = [_checked_counts(profile, elf)]
        Path(path).write_bytes(text.bolt_text(parts[0], elf))
    largest = max(parts, key=lambda part: part.branches)
    needed = checks.branches_needed(largest)
    total = sum(part.branches for part in parts)
    if total < needed:
        checks.check_enough(largest, elf, needed, profile.is_exact)
    result = ExportResult(len(largest.edges), "edges", total, profile.branches, needed)
    return [f"-data={path}"] if is_mapped_back else ["--pa", "-p", path], result


def _checked_counts(profile: Profile, elf: Elf) -> BinaryCounts:
    counts = counts_in(profile, elf.name)
    checks.check_counts(counts, elf)
    return counts


def _write_mapped_back(
    profile: Profile, files: list[Elf], bolt: Bolt, path: str
) -> list[BinaryCounts]:
    """An .fdata line names a branch, and ends with its mispredictions and its count."""
    parts, missed, taken = [], Counter[str](), Counter[str]()
    for elf in files:
        parts.append(_checked_counts(profile, elf))
        Path(f"{path}.counts").write_bytes(_text_for_map(parts[-1], elf))
        bolt.translate(elf, f"{path}.counts", path)
        for line in Path(path).read_text("latin-1").splitlines():
            if line != _MAPPED_BACK:
                branch, mispredictions, count = line.rsplit(" ", 2)
                missed[branch] += int(mispredictions)
                taken[branch] += int(count)
    lines = [_MAPPED_BACK, *(f"{branch} {missed[branch]} {n}" for branch, n in taken.items())]
    Path(path).write_text("\n".join(lines) + "\n", "latin-1")
    return parts


def _text_for_map(counts: BinaryCounts, elf: Elf) -> bytes:
    """With its map, BOLT misses the step from a call to the block after it, so that is a range."""
    decoder = counts.image.decoder("")
    assert decoder is not None
    resumed = counts.ranges.totals_by("start", "count")
    lines = [counts.edges.format(b"B %x %x %d %d\n"), counts.ranges.format(b"F %x %x %d\n")]
    for site, calls in counts.edges.totals_by("source", "count").items():
        found = decoder.decode(elf.read_at(site, decoder.longest_instruction), site)
        if found and found.type in CALLS and (times := min(calls, resumed[site + found.size])):
            lines.append(b"F %x %x %d\n" % (site, site + found.size, times))
    return b"".join(lines)


def _is_optimised(binary: Binary, original: Elf, options: SymbolOptions) -> bool:
    if original.build_id:
        return bolted_file.is_made_from(binary.build_id, canonical_id(original.build_id))
    found = ElfImage(binary, options).elf if binary.checksum else None
    return bool(found and bolted_file.has_code_of(found, original))


def _file_with_map(binary: Binary, original: Elf, options: SymbolOptions) -> Elf:
    files = ElfImage(binary, options).files
    found = files.symbols if files.binary else None
    if not found or not has_section(found, ".symtab"):
        raise UsageError(
            f"what ran as {binary.path} is an optimised {original.name}, and mapping it back takes "
            "that very file, unstripped: name it with --optimized"
        )
    checks.check_for_bolt(found)
    return found

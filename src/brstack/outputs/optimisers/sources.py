"""The source of the functions that ran in a binary, and the compilers that built them."""

import re
from collections import Counter

from brstack.model.errors import UsageError, warn
from brstack.outputs.optimisers.source_profile import SourceProfile
from brstack.profile.one_binary import BinaryCounts
from brstack.symbols.elf import Elf
from brstack.symbols.files import has_section
from brstack.symbols.lines import LineTable
from brstack.symbols.options import SymbolOptions
from brstack.util.rows import Rows

# As in "GNU C++17 12.2.0 -O2" and "GNU GIMPLE 14.1.1 20240522". The assembler is "GNU AS 2.40".
_GCC = re.compile(rb"GNU (?!AS )\S+ (\d{1,3})\.")


class Sources:
    """`elf` is the file with the DWARF. Warns if that describes little of the code that ran."""

    def __init__(self, counts: BinaryCounts, elf: Elf, options: SymbolOptions) -> None:
        self.elf, self._counts = elf, counts
        # This owns the map's strings.
        self._lines = LineTable(elf, options, bytes)
        ranges, first, ran = counts.ranges, {0: 0}, Counter[int]()
        symbols = counts.functions(ranges["start"])
        for start, end, count, symbol in Rows.join(ranges, symbol=symbols):
            # One address stands for each symbol. Code that has none is looked up range by range.
            ran[first.setdefault(symbol, start) or start] += (end - start + 1) * count
        # Pseudo-probes take the place of lines, but DWARF must still describe their functions.
        self._map = self._lines.source_map(ran, not has_section(elf, ".pseudo_probe"))
        # How many bytes ran in the code of each compiler.
        self.producers: Counter[bytes] = Counter()
        for address, scope in self._map.functions.items():
            self.producers[self._map.producers[scope]] += ran[address]
        share = self.producers.total() / ran.total()
        if self._lines.was_read and share < 0.9:
            warn(
                f"only {share:.0%} of the hot code in {elf.name} has debug info, "
                "and the profile will lack the rest: compile every file with -g"
            )

    def gcc_versions(self) -> Counter[int]:
        """How many bytes ran in the code of each release of GCC. 0 stands for other compilers."""
        versions: Counter[int] = Counter()
        for producer, ran in self.producers.items():
            versions[int(found[1]) if (found := _GCC.match(producer)) else 0] += ran
        return versions

    def main_gcc_version(self) -> int:
        """The release of GCC that built most of the code that ran, or 0 if another compiler did."""
        return next((version for version, _ in self.gcc_versions().most_common(1)), 0)

    def for_gcc(self, version: int) -> SourceProfile:
        # GCC 13 was the first to look at discriminators.
        split = _split_for_gcc_16 if version >= 16 else _split_for_older_gcc
        profile = SourceProfile(self._counts, self._map, split if version >= 13 else _ignored)
        profile.count_statements(has_discriminators=version >= 13)
        profile.count_calls()
        if not any(total for total, _ in profile.totals()):
            raise UsageError(f"the code that ran in {self.elf.name} has no lines: compile with -g")
        return profile

    def for_llvm(self) -> SourceProfile:
        profile = SourceProfile(self._counts, self._map, _split_for_llvm)
        profile.count_instructions()
        return profile


def _ignored(discriminator: int) -> tuple[int, int]:
    return 0, 1


def _split_for_older_gcc(discriminator: int) -> tuple[int, int]:
    return discriminator & 0xFFFF, 1


def _split_for_gcc_16(discriminator: int) -> tuple[int, int]:
    """The bits from 15 up number the copies of a block, whose counts add up."""
    return discriminator & 0xFF, discriminator >> 8 & 0x7F or 1


def _split_for_llvm(discriminator: int) -> tuple[int, int]:
    """Each part is a set bit, for 0, or has 7 bits, or has 14 if the seventh is set."""
    parts = []
    for _ in range(2):
        size = 1 if discriminator & 1 else 14 if discriminator & 0x40 else 7
        bits, discriminator = discriminator & (1 << size) - 1, discriminator >> size
        parts.append(bits >> 1 & 0x1F | bits >> 7 << 5)
    return parts[0], parts[1] or 1

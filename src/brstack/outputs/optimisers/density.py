"""Says whether a compiler has enough samples, by llvm-profgen's measure. GCC has none of its own.

A function's density is the mean count of its lines or probes, with those that were inlined in it. A
profile's is the lowest among the densest functions that hold nearly all of its counts.
"""

import math
from collections.abc import Iterable

from brstack.model.errors import FormatError
from brstack.profile.one_binary import BinaryCounts
from brstack.profile.span_counts import highest_counts
from brstack.symbols.elf import Elf, Section
from brstack.symbols.pseudo_probes import ProbeReader, name_hash
from brstack.util.rows import ALL_BITS, Rows, shift_table

_DENSITY, _HOT_SHARE = 50, 0.99


def branches_needed(counts: BinaryCounts, functions: Iterable[tuple[int, int]]) -> int:
    """Takes each function's total count, and its number of lines or probes."""
    densities = sorted(((total / size, total) for total, size in functions if total), reverse=True)
    left = _HOT_SHARE * sum(total for _, total in densities)
    for density, total in densities:
        if (left := left - total) <= 0:
            return math.ceil(counts.branches * _DENSITY / density)
    return 0


def probe_totals(counts: BinaryCounts, elf: Elf, section: Section) -> list[tuple[int, int]]:
    """What `branches_needed` takes, for a binary with pseudo-probes."""
    symbols, starts = counts.image.symbols, {}
    for symbol in set(counts.functions(counts.ranges["start"]).words) - {0}:
        address = counts.image.address_of(symbols.start(symbol)) or 0
        starts.update(dict.fromkeys(map(name_hash, symbols.aliases(symbol)), address))
    try:
        probes = ProbeReader(elf.contents(section), starts).probes()
    except IndexError:
        raise FormatError(f"the pseudo-probes of {elf.name} are damaged") from None
    ends = probes["address"].shifted(shift_table([(0, ALL_BITS, 1)]))
    spans = Rows.join(start=probes["address"], end=ends)
    ran = highest_counts(counts.ranges, spans, Rows.of(range(len(spans))), len(spans))
    each = Rows.join(probes["function", "body", "index"], ran).summing("count")
    sums = Rows.join(each["function", "count"], size=each["count"].between(0, ALL_BITS))
    return [(total, size) for _, total, size in sums.summing("count", "size")]

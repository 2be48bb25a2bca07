"""Tells a linker which functions to put together, for those who cannot run BOLT."""

import re
from collections import Counter

from brstack.profile.one_binary import BinaryCounts
from brstack.util.rows import Rows

# The linkers' files have no quoting. Stubs and versioned names are no section's own symbols.
_PLAIN_NAME = re.compile(rb"[\w.$]+")
# mold cannot sort, so its one group leaves out what would dilute it: this share of the code run.
_COLD_SHARE = 0.001


def call_graph(counts: BinaryCounts) -> bytes:
    """For lld: lines of a caller, a callee and how often. lld works out the order."""
    calls = counts.calls["caller", "callee", "count"].summing("count")
    calls = calls.sorted("count", descending=True)
    names = _names(counts, calls["caller"].named("callee") + calls["callee"])
    return b"".join(
        b"%b %b %d\n" % (names[caller], names[callee], count)
        for caller, callee, count in calls
        if caller in names and callee in names and caller != callee
    )


def hot_sections(counts: BinaryCounts) -> bytes:
    """For mold, which takes no order: options for objcopy that name the hot functions' sections."""
    ranges, work = counts.ranges, Counter[int]()
    functions = counts.functions(ranges["start"])
    for start, end, count, function in Rows.join(ranges, function=functions):
        work[function] += (end - start + 1) * count
    names, left, lines = _names(counts, functions), work.total(), []
    least = left * _COLD_SHARE
    for function, done in work.most_common():
        if function in names and left > least:
            # A section is named after one of the symbols in it.
            for name in filter(_PLAIN_NAME.fullmatch, counts.image.symbols.aliases(function)):
                lines.append(b"--rename-section .text.%b=.text.hot.%b\n" % (name, name))
        left -= done
    return b"".join(lines)


def _names(counts: BinaryCounts, functions: Rows) -> dict[int, bytes]:
    names = {number: counts.image.symbols.mangled(number) for number in set(functions.words) - {0}}
    return {number: name for number, name in names.items() if _PLAIN_NAME.fullmatch(name)}

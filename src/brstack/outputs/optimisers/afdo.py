"""Writes the `.afdo` file that GCC's `-fauto-profile` reads.

It has a header, a summary (version 3), the names, the functions and an empty list of modules. GCC
skips each section's length, and reads words in the byte order that the header shows.
"""

import os
import struct
from collections import Counter
from collections.abc import Iterator, Mapping

from brstack.model.errors import UsageError
from brstack.outputs.optimisers.source_profile import Body
from brstack.outputs.optimisers.sources import Sources
from brstack.util.text import printable

# For each release of GCC, the only version of the file that it takes.
FILE_VERSIONS = {11: 1, 12: 2, 13: 2, 14: 2, 15: 2, 16: 3}

_MAGIC = 0x6763_6461
_SUMMARY, _NAMES, _FUNCTIONS, _MODULES, _WORKING_SET = (
    tag << 24 for tag in (0xA8, 0xAA, 0xAC, 0xAE, 0xAF)
)
_INDIRECT_CALL_TARGET = 7
_NO_FILE = 0xFFFF_FFFF
_WORKING_SETS = 128
# In millionths of the total count.
_CUTOFFS = (
    *(10_000, *range(100_000, 1_000_000, 100_000)),
    *(950_000, 990_000, 999_000, 999_900, 999_990, 999_999),
)
_PLACE, _TARGET = struct.Struct("<IIQ").pack, struct.Struct("<IQQ").pack


def checked_version(sources: Sources, given: int | None) -> int:
    """The release of GCC to write for: the one that built the code, unless another is given."""
    name, versions = sources.elf.name, sources.gcc_versions()
    if not versions:
        raise UsageError(f"the code that ran in {name} has no debug info: compile it with -g")
    version = given or sources.main_gcc_version()
    if not version or not any(versions):
        producer = printable(os.fsdecode(sources.producers.most_common(1)[0][0][:60]))
        raise UsageError(
            f"{name} was built by {producer or 'an unknown compiler'}, and not by GCC: "
            "build it with GCC, or for Clang and Rust use `export llvm`"
        )
    if version not in FILE_VERSIONS:
        raise UsageError(
            f"the profiles of GCC {min(FILE_VERSIONS)} to {max(FILE_VERSIONS)} are known, but not "
            f"those of GCC {version}: use one of those releases, or try one's --gcc-version"
        )
    return version


def afdo_bytes(functions: Mapping[bytes, Body], gcc_version: int) -> bytes:
    return _Writer(FILE_VERSIONS[gcc_version]).file(functions)


class _Writer:
    def __init__(self, version: int) -> None:
        self._version = version
        # GCC asserts that no function has the number 0.
        self._names: dict[bytes, int] = {b"": 0}
        self._counts: Counter[int] = Counter()

    def file(self, functions: Mapping[bytes, Body]) -> bytes:
        bodies = [_words(_FUNCTIONS, 0, len(functions))]
        for name, body in functions.items():
            # Version 3 has room for the time of a function's first sample.
            bodies += _counters(body.entries), _counters(0) * (self._version >= 3)
            self._add_body(name, body, bodies)
        parts = [_words(_MAGIC, self._version, 0)]
        if self._version >= 3:
            parts += self._summary(functions)
        parts += *self._name_table(), *bodies, _words(_MODULES, 0, 0)
        # No GCC reads this, but AutoFDO's own tools do.
        parts += _words(_WORKING_SET, 3 * _WORKING_SETS), bytes(12 * _WORKING_SETS)
        return b"".join(parts)

    def _number(self, name: bytes) -> int:
        return self._names.setdefault(name, len(self._names))

    def _add_body(self, name: bytes, body: Body, parts: list[bytes]) -> None:
        parts.append(_words(self._number(name), len(body.counts), len(body.inlined)))
        if self._version >= 3:
            self._counts.update(body.counts.values())
        for position, count in body.counts.items():
            if targets := body.targets.get(position):
                parts.append(_PLACE(position, len(targets), count))
                for target, calls in targets.items():
                    parts.append(_TARGET(_INDIRECT_CALL_TARGET, self._number(target), calls))
            else:
                parts.append(_PLACE(position, 0, count))
        for (position, callee), inlined in body.inlined.items():
            parts.append(_words(position))
            self._add_body(callee, inlined, parts)

    def _name_table(self) -> Iterator[bytes]:
        yield _words(_NAMES, 0)
        # Version 3 can give each name a file, but GCC 16 still merges functions of one name.
        has_files = self._version >= 3
        yield _words(0) * has_files + _words(len(self._names))
        for name in self._names:
            yield self._string(name) + _words(_NO_FILE) * has_files

    def _string(self, text: bytes) -> bytes:
        if self._version == 1:
            words = len(text) // 4 + 1
            return _words(words) + text.ljust(4 * words, b"\0")
        return _words(len(text) + 1) + text + b"\0"

    def _summary(self, functions: Mapping[bytes, Body]) -> Iterator[bytes]:
        """For each cutoff: the least of the largest counts that add up to it, and their number."""
        counts = self._counts
        total = sum(count * times for count, times in counts.items())
        most_entries = max(body.entries for body in functions.values())
        yield _words(_SUMMARY)
        yield _counters(total, max(counts), most_entries, counts.total(), len(functions))
        yield _counters(len(_CUTOFFS))
        rising, reached, least, taken = sorted(counts), 0, 0, 0
        for cutoff in _CUTOFFS:
            while reached < total * cutoff // 1_000_000:
                least = rising.pop()
                reached, taken = reached + least * counts[least], taken + counts[least]
            yield _words(cutoff) + _counters(least, taken)


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}I", *values)


def _counters(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}Q", *values)

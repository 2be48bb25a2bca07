"""A profile by source line, as compilers want: for each function, a tree of its inlined calls."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable
from ctypes import string_at
from functools import cache

from brstack.model.branch import BranchType
from brstack.profile.one_binary import BinaryCounts
from brstack.profile.span_counts import highest_counts, statement_counts
from brstack.symbols.lines import SourceMap
from brstack.util.rows import Rows

# Splits a discriminator into the part that tells a line's blocks apart, and the number of trips
# round a loop that this code makes at once.
Splitter = Callable[[int], tuple[int, int]]

# What GCC adds to the names of the pieces and copies that it makes after reading a profile.
_LATE_SUFFIX = re.compile(rb"\.(?:cold|part|isra|constprop|lto_priv|localalias)\b(?:\.\d+)?")
_INDIRECT = BranchType.IND, BranchType.IND_CALL


class Body:
    """The counts of a function, or of one inlined call.

    A position is a line's distance from the function's declaration, shifted left by 16, with the
    discriminator below it.
    """

    __slots__ = ("counts", "entries", "inlined", "targets")

    def __init__(self) -> None:
        self.entries = 0
        self.counts: dict[int, int] = {}
        # How often the indirect call at a position led to each function.
        self.targets: dict[int, Counter[bytes]] = {}
        self.inlined: dict[tuple[int, bytes], Body] = {}

    def add(self, other: "Body") -> None:
        self.entries += other.entries
        for position, count in other.counts.items():
            self.counts[position] = self.counts.get(position, 0) + count
        for position, targets in other.targets.items():
            self.targets[position] = self.targets.get(position, Counter()) + targets
        for call, body in other.inlined.items():
            self.inlined.setdefault(call, Body()).add(body)


class SourceProfile:
    """`functions` has each function that ran, by its linkage name, and clones count as theirs.

    It is empty of counts until they are added in the way of one compiler.
    """

    def __init__(self, counts: BinaryCounts, source: SourceMap, split: Splitter) -> None:
        self.functions: defaultdict[bytes, Body] = defaultdict(Body)
        self._counts, self._source, self._split = counts, source, cache(split)
        # These are by the number of a scope. Scopes of one function's code that have the same body
        # have one instance, which is the first of them.
        self._bodies, self._first_lines, self._instances = [Body()], [0], [0]
        self._roots = self._bodies[:]
        # By the number of a symbol.
        self._names: dict[int, bytes] = {}
        self._add_scopes()

    def totals(self) -> list[tuple[int, int]]:
        """Each function's sum of counts and their number, with those of its inlined calls."""
        sums = dict.fromkeys(self._roots, (0, 0))
        for body, function in dict(zip(self._bodies, self._roots, strict=True)).items():
            total, size = sums[function]
            sums[function] = total + sum(body.counts.values()), size + len(body.counts)
        return list(sums.values())

    def count_instructions(self) -> None:
        """LLVM's way: a position has the count of its most executed instruction."""
        places, groups = self._places(self._source.spans, True).distinct()
        highest = highest_counts(self._counts.ranges, self._source.spans, groups, len(places))
        for scope, line, discriminator, count in Rows.join(places, highest):
            counts, at = self._bodies[scope].counts, self._position(scope, line, discriminator)
            counts[at] = max(counts.get(at, 0), count * self._split(discriminator)[1])

    def count_statements(self, has_discriminators: bool) -> None:
        """For GCC, which marks where each statement begins."""
        ranges, spans, marks = self._counts.ranges, self._source.spans, self._source.statements
        places, groups = self._places(spans + marks, has_discriminators).distinct()
        by_line = places.take(groups.head(len(spans)).distinct()[0]).sorted("line")
        last_lines = dict(zip(by_line.column("scope"), by_line.column("line"), strict=True))
        found = statement_counts(ranges, spans, marks, groups, len(places))
        for scope, line, discriminator, count in Rows.join(places, found):
            # A mark beyond a function's code is of another function that was inlined to nothing.
            if line <= last_lines.get(scope, 0):
                base, trips = self._split(discriminator) if discriminator else (0, 1)
                at = (line - self._first_lines[scope] & 0xFFFF) << 16 | base
                counts = self._bodies[scope].counts
                counts[at] = counts.get(at, 0) + count * trips

    def count_calls(self) -> None:
        """Adds each function's entries, and the targets of indirect calls."""
        calls, symbols = self._counts.calls, self._counts.image.symbols
        pieces: Counter[bytes] = Counter()
        for callee, count in calls.totals_by("callee", "count").items():
            name, symbol = self._names.get(callee), symbols.mangled(callee)
            if name and b".part." in symbol:
                pieces[name] += count
            elif name and b".cold" not in symbol:
                self.functions[name].entries += count
        # The head of a split function may have been inlined into its callers.
        for name, count in pieces.items():
            self.functions[name].entries = max(self.functions[name].entries, count)
        calls = calls.where(self._counts.types(calls["source"]).map(_INDIRECT.__contains__))
        spans = self._source.spans.sorted("start")
        starts = spans.words[0 :: spans.width]
        for source, _, count, _, callee in calls:
            at = (bisect_right(starts, source) - 1) * spans.width
            if at >= 0 and source < spans.words[at + 1] and callee in self._names:
                scope, line, discriminator = spans.words[at + 2 : at + 5]
                position = self._position(scope, line, discriminator)
                targets = self._bodies[scope].targets.setdefault(position, Counter())
                targets[self._names[callee]] += count

    def count_cold_lines_once(self) -> None:
        """GCC 16 takes a count of 0 for no news, and guesses. It believes a count of 1."""
        for body in dict.fromkeys(self._bodies):
            body.counts = {position: count or 1 for position, count in body.counts.items()}

    def outline(self) -> None:
        """Adds each inlined call to its function's own counts too, and counts it on its line.

        Before GCC 16, a call that the next build does not inline early would lose its counts.
        """
        outlined: defaultdict[bytes, Body] = defaultdict(Body)
        # Inner calls come last.
        for body in reversed(dict.fromkeys(self._bodies)):
            for (position, name), call in body.inlined.items():
                if entries := call.counts and call.counts[min(call.counts)]:
                    body.counts[position] = max(body.counts.get(position, 0), entries)
                    outlined[name].add(call)
                    outlined[name].entries += entries
        for name, body in outlined.items():
            self.functions[name].add(body)

    def _position(self, scope: int, line: int, discriminator: int) -> int:
        return (line - self._first_lines[scope] & 0xFFFF) << 16 | self._split(discriminator)[0]

    def _places(self, spans: Rows, has_discriminators: bool) -> Rows:
        discriminators = spans["discriminator"].bits(0, 0xFFFF_FFFF * has_discriminators)
        instances = Rows.of(self._instances).take(spans["scope"]).named("scope")
        return Rows.join(instances, spans["line"], discriminators)

    def _add_scopes(self) -> None:
        addresses, symbols = Rows.of(self._source.functions), defaultdict(list)
        for address, symbol in Rows.join(addresses, symbol=self._counts.functions(addresses)):
            symbols[self._source.functions[address]].append(symbol)
        text = cache(lambda address: string_at(address) if address else b"?")
        instances: dict[Body, int] = {}
        declarations = [(0, 0)]
        for number, row in enumerate(self._source.scopes, 1):
            parent, name, _, first_line, call_line, discriminator = row
            declarations.append((name, first_line))
            if not parent:
                linked = self._linkage_name(symbols[number][0], text(name))
                self._names.update(dict.fromkeys(symbols[number], linked))
                body, instances = self.functions[linked], {}
            elif declarations[parent] == (name, call_line) == declarations[number]:
                # GCC split the function, and inlined the piece into it again.
                body = self._bodies[parent]
            else:
                call = self._position(parent, call_line, discriminator), text(name)
                body = self._bodies[parent].inlined.setdefault(call, Body())
            self._bodies.append(body)
            self._roots.append(self._roots[parent] if parent else body)
            self._first_lines.append(first_line)
            self._instances.append(instances.setdefault(body, number))

    def _linkage_name(self, symbol: int, declared: bytes) -> bytes:
        """DWARF has none for C++'s local functions, and several symbols can share their code."""
        names = [_LATE_SUFFIX.sub(b"", name) for name in self._counts.image.symbols.aliases(symbol)]
        return declared if declared in names or not symbol else names[0] or declared

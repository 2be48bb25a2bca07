"""The page's tables of functions, branches, binaries and calls."""

import heapq
from collections import Counter
from typing import Literal, NamedTuple

from brstack.outputs.html.directory import Directory, Place
from brstack.outputs.html.sites import hottest_sites
from brstack.profile.costs import Costs
from brstack.profile.counts import SOURCE, TARGET
from brstack.profile.symbolizer import type_name

_MOST_ROWS = 10_000
_MOST_CALLS = 30_000

# How table.js shows a cell. A share has a bar, and a rate has none.
Kind = Literal["share", "rate", "count", "type", "function", "binary", "place", "targets"]


class Column(NamedTuple):
    """`about` says what the figures count, or what they are a share of."""

    heading: str
    kind: Kind
    about: str = ""


class Table(NamedTuple):
    """One of the page's sortable tables. Its first column is a share of `whole`.

    `total` counts the rows that were left out too.
    """

    columns: list[Column]
    rows: list[list[object]]
    total: int
    whole: str


_BINARY = Column("Binary", "binary")


def function_table(directory: Directory, costs: Costs) -> Table:
    columns = [
        Column("Own", "share", f"In the function itself, of all {costs.basis}"),
        Column("With callees", "share", f"In it and in what it called, of all {costs.basis}"),
        Column("Branches", "count", "Recorded branches that were taken in the function itself"),
        Column("Calls", "count", "Recorded calls of it, and tail calls"),
        Column("Mispredicts", "count", "Of its taken branches"),
        Column("Cycles", "count", "Between its recorded branches"),
        Column("Function", "function"),
        _BINARY,
    ]
    counts = {function: rest for function, *rest in directory.functions.hottest}
    own, inclusive = costs.own, costs.inclusive or Counter()
    # A function that only calls others may have no cost of its own, and yet much with theirs.
    known = dict.fromkeys([*own, *inclusive, *counts]) if own else {}
    kept = heapq.nlargest(_MOST_ROWS, known, lambda each: max(own[each], inclusive[each]))
    rows: list[list[object]] = [
        [
            *(_percent(own[function], costs.total), _percent(inclusive[function], costs.total)),
            *counts.get(function, (0, 0, 0, 0)),
            *(directory.number(function), function.binary),
        ]
        for function in sorted(kept, key=lambda each: -own[each])
    ]
    return Table(columns, rows, len(known), costs.basis)


def branch_table(directory: Directory) -> Table:
    columns = [
        Column("% of branches", "share", "Of all the recorded taken branches"),
        Column("Taken", "count", "How often it was taken, to any target"),
        Column("Taken rate", "rate", "Of the times that it ran"),
        Column(
            "Rarer way", "count", "How often it went its less usual way: sort to find hard ones"
        ),
        Column("Mispredicts", "count", "As the hardware reported them"),
        Column("Mispredict rate", "rate", "Of the times that it was taken"),
        Column("Type", "type"),
        Column("Branch", "place"),
        Column("Targets", "targets", "Each with its share of the times that the branch was taken"),
        _BINARY,
    ]
    sites, total = hottest_sites(directory.functions, _MOST_ROWS)
    whole = directory.functions.profile.branches
    rows: list[list[object]] = [
        [
            *(_percent(times, whole), times),
            _percent(left, reached) if reached else None,
            min(left, reached - left) if reached else None,
            *(missed, _percent(missed, times) if missed else None),
            *(type_name(kind), directory.place(binary, offset)),
            [(*directory.place(other, target), count) for other, target, count in targets],
            binary,
        ]
        for binary, offset, kind, times, missed, left, reached, targets in sites
    ]
    return Table(columns, rows, total, "taken branches")


def binary_table(costs: Costs) -> Table:
    sums: Counter[int] = Counter()
    for function, cost in costs.own.items():
        sums[function.binary] += cost
    rows: list[list[object]] = [
        [_percent(cost, costs.total), binary] for binary, cost in sums.most_common(_MOST_ROWS)
    ]
    columns = [Column("Own", "share", f"Of all {costs.basis}"), _BINARY]
    return Table(columns, rows, len(sums), costs.basis)


def call_sites(directory: Directory) -> list[tuple[Place, int, int]]:
    """The busiest sites, each with its callee's number and a count."""
    calls = directory.functions.calls[*SOURCE, *TARGET, "count"].summing("count")
    busiest = calls.sorted("count", descending=True).head(_MOST_CALLS)
    return [
        (directory.place(binary, source), directory.place(other, target)[0], count)
        for binary, source, other, target, count in busiest
    ]


def _percent(part: int, whole: int) -> float:
    """Only all is 100, and only none is 0."""
    exact = 100 * part / max(whole, 1)
    return exact if exact in (0, 100) else min(float(f"{exact:.4g}"), 99.99)

"""The page's tables of functions, branches and binaries."""

from collections import Counter
from typing import NamedTuple

from brstack.profile.counts import SOURCE, TARGET
from brstack.profile.functions import Function, FunctionProfile
from brstack.profile.grouping import Value
from brstack.profile.symbolizer import type_name
from brstack.util.rows import Rows

_MOST_ROWS = 10_000


class Table(NamedTuple):
    """One of the page's sortable tables.

    A row has a value for each heading, and then a link or None. `total` counts rows cut too.
    """

    headings: list[str]
    rows: list[list[Value]]
    total: int


def function_table(functions: FunctionProfile, pages: dict[Function, int]) -> Table:
    scale = 100 / max(functions.profile.branches, 1)
    rows: list[list[Value]] = [
        [
            round(branches * scale, 4),
            *(branches, calls, mispredicts, cycles),
            functions.name(function),
            functions.symbolizer.dso(function.binary),
            f"code/{pages[function]}" if function in pages else None,
        ]
        for function, branches, calls, mispredicts, cycles in functions.hottest[:_MOST_ROWS]
    ]
    headings = ["Share", "Branches", "Calls", "Mispredicts", "Cycles", "Function", "Binary"]
    return Table(headings, rows, len(functions.hottest))


def branch_table(functions: FunctionProfile, pages: dict[Function, int]) -> Table:
    symbolizer, edges = functions.symbolizer, functions.profile.with_sources()
    sums = "count", "mispredicts"
    edges = Rows.join(edges[*SOURCE, *TARGET], symbolizer.types(edges), edges[sums]).summing(*sums)
    scale = 100 / max(functions.profile.branches, 1)
    rows: list[list[Value]] = []
    hottest = edges.sorted("count", descending=True).head(_MOST_ROWS)
    for binary, source, other, target, kind, count, missed in hottest:
        page = pages.get(functions.at(binary, source))
        rows.append(
            [
                *(round(count * scale, 4), count, missed, type_name(kind)),
                functions.place_name(binary, source, binary),
                functions.place_name(other, target, binary),
                symbolizer.dso(binary),
                None if page is None else f"code/{page}/{functions.address(binary, source):x}",
            ]
        )
    headings = ["Share", "Taken", "Mispredicts", "Type", "From", "To", "Binary"]
    return Table(headings, rows, len(edges))


def binary_table(functions: FunctionProfile) -> Table:
    branches: Counter[int] = Counter()
    for stats in functions.hottest:
        branches[stats.function.binary] += stats.branches
    scale = 100 / max(functions.profile.branches, 1)
    rows: list[list[Value]] = [
        [round(count * scale, 4), count, functions.symbolizer.dso(binary), None]
        for binary, count in branches.most_common(_MOST_ROWS)
    ]
    return Table(["Share", "Branches", "Binary"], rows, len(branches))

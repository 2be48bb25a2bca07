"""The page's tables of functions, branches and binaries."""

from collections import Counter
from typing import NamedTuple

from brstack.profile.counts import COUNT, MISPREDICTS, SOURCE, SOURCE_BINARY, TARGET, TARGET_BINARY
from brstack.profile.functions import Function, FunctionTable
from brstack.profile.grouping import Value
from brstack.profile.symbolizer import type_name
from brstack.util.rows import Rows

_MOST_ROWS = 10_000


class Table(NamedTuple):
    """A row has a value for each heading, and then a link or None. `total` counts rows cut too."""

    headings: list[str]
    rows: list[list[Value]]
    total: int


def function_table(functions: FunctionTable, pages: dict[Function, int]) -> Table:
    scale = 100 / max(functions.profile.branches, 1)
    rows: list[list[Value]] = [
        [
            round(branches * scale, 4),
            *(branches, calls, mispredicts, cycles),
            functions.name(function),
            functions.places.dso(function.binary),
            f"code/{pages[function]}" if function in pages else None,
        ]
        for function, branches, calls, mispredicts, cycles in functions.hottest[:_MOST_ROWS]
    ]
    headings = ["Share", "Branches", "Calls", "Mispredicts", "Cycles", "Function", "Binary"]
    return Table(headings, rows, len(functions.hottest))


def branch_table(functions: FunctionTable, pages: dict[Function, int]) -> Table:
    places, traces = functions.places, functions.profile.with_sources()
    ends = traces.select(SOURCE_BINARY, SOURCE, TARGET_BINARY, TARGET)
    edges = Rows.join(ends, places.types(traces), traces.select(COUNT, MISPREDICTS)).summed(5)
    scale = 100 / max(functions.profile.branches, 1)
    rows: list[list[Value]] = []
    hottest = edges.sorted(5, descending=True).head(_MOST_ROWS)
    for binary, source, other, target, kind, count, missed in hottest:
        page = pages.get(functions.at(binary, source))
        rows.append(
            [
                *(round(count * scale, 4), count, missed, type_name(kind)),
                functions.place_name(binary, source, binary),
                functions.place_name(other, target, binary),
                places.dso(binary),
                None if page is None else f"code/{page}/{functions.address(binary, source):x}",
            ]
        )
    headings = ["Share", "Taken", "Mispredicts", "Type", "From", "To", "Binary"]
    return Table(headings, rows, len(edges))


def binary_table(functions: FunctionTable) -> Table:
    branches: Counter[int] = Counter()
    for heat in functions.hottest:
        branches[heat.function.binary] += heat.branches
    scale = 100 / max(functions.profile.branches, 1)
    rows: list[list[Value]] = [
        [round(count * scale, 4), count, functions.places.dso(binary), None]
        for binary, count in branches.most_common(_MOST_ROWS)
    ]
    return Table(["Share", "Branches", "Binary"], rows, len(branches))

"""The views that `report` draws from a profile."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from brstack.model.branch import BranchType
from brstack.profile.counts import (
    COUNT,
    CROSSES_2M,
    CROSSES_4K,
    DETAIL,
    MISPREDICTS,
    SOURCE,
    SOURCE_BINARY,
    TARGET,
    TARGET_BINARY,
    Profile,
)
from brstack.profile.grouping import Grouping, Value
from brstack.profile.loops import find_loops
from brstack.profile.symbolizer import Phrases, Symbolizer, hexadecimal, labels, type_name
from brstack.util.rows import Rows

Columns = dict[str, Sequence[Value]]

_CALLS = (BranchType.CALL, BranchType.IND_CALL, BranchType.COND_CALL)
_INDIRECT = (BranchType.IND, BranchType.IND_CALL)
_NAMED_AT_ONCE = 1 << 14


class View(NamedTuple):
    """Rows in order, and a way to name only as many of them as will be shown.

    Each row's share of the whole is its column `weight`, out of `total`.
    """

    rows: Rows
    weight: int
    total: int
    describe: Callable[[Rows], Columns]

    @classmethod
    def ranked(cls, rows: Rows, weight: int, describe: Callable[[Rows], Columns]) -> "View":
        return cls(rows.sorted(weight, descending=True), weight, rows.total(weight), describe)


def groups(grouping: Grouping) -> View:
    rows = grouping.finish()
    count = rows.width - 1

    def describe(top: Rows) -> Columns:
        return {"count": top.column(count), **grouping.columns(top)}

    return View(rows, count, rows.total(count), describe)


def calls(profile: Profile, places: Symbolizer) -> View:
    grouping = Grouping(("dso_from", "symbol_from", "dso_to", "symbol_to"), places)
    grouping.add(_of_types(profile, places, _CALLS))
    return groups(grouping)


def types(profile: Profile, places: Symbolizer) -> View:
    """As in perf, the shares are of the branches that have a type and a source."""
    traces = profile.with_sources()
    kinds = places.types(traces)
    crossings = traces.select(DETAIL).bits(0, CROSSES_4K | CROSSES_2M)
    counts: Counter[str] = Counter()
    extras: Counter[str] = Counter()
    rows = Rows.join(kinds, crossings, traces.select(SOURCE, TARGET, COUNT))
    for kind, crossing, source, target, count in rows.where(kinds):
        counts[type_name(kind)] += count
        if kind == BranchType.COND:
            extras["COND_FWD" if target > source else "COND_BWD"] += count
        if crossing:
            extras["CROSS_4K" if crossing == CROSSES_4K else "CROSS_2M"] += count
    listed = counts.most_common() + sorted(extras.items())

    def describe(top: Rows) -> Columns:
        return {"count": top.column(1), "type": [listed[row][0] for row in top.column(0)]}

    rows = Rows.join(Rows.of(range(len(listed))), Rows.of(count for _, count in listed))
    return View(rows, 1, counts.total(), describe)


def untyped(profile: Profile, places: Symbolizer) -> int:
    return _of_types(profile, places, [BranchType.UNKNOWN]).total(COUNT)


def blocks(profile: Profile, places: Symbolizer) -> View:
    return _blocks(profile, places, weight=3)


def cycles(profile: Profile, places: Symbolizer) -> View:
    return _blocks(profile, places, weight=4)


def _blocks(profile: Profile, places: Symbolizer, weight: int) -> View:
    def describe(top: Rows) -> Columns:
        starts = places.locate(top.select(0, 1))
        return {
            "count": top.column(3),
            "cycles": [cycles or None for cycles in top.column(4)],
            "average_cycles": [cycles / count if cycles else None for *_, count, cycles in top],
            "dso": labels(top.select(0), places.dso),
            "start": _addresses(starts),
            "end": _addresses(places.locate(top.select(0, 2))),
            "block": places.offset_names(starts),
        }

    return View.ranked(profile.ranges(), weight, describe)


def mispredicts(profile: Profile, places: Symbolizer) -> View:
    def describe(top: Rows) -> Columns:
        return {
            "mispredicts": top.column(3),
            "taken": top.column(2),
            "percent_of_taken": [100 * missed / max(taken, 1) for *_, taken, missed in top],
            **_place(places, top.select(0, 1), "branch"),
        }

    rows = profile.with_sources().select(SOURCE_BINARY, SOURCE, COUNT, MISPREDICTS).summed(2)
    return View.ranked(rows.where(rows.select(3)), 3, describe)


def indirect(profile: Profile, places: Symbolizer) -> View:
    """The busiest sites come first, each with its targets."""

    def describe(top: Rows) -> Columns:
        return {
            "count": top.column(5),
            "percent_of_site": [100 * count / max(site, 1) for *_, count, site, _ in top],
            "type": labels(top.select(4), type_name),
            **edge_ends(places, top, "site"),
        }

    traces = _of_types(profile, places, _INDIRECT)
    ends = traces.select(SOURCE_BINARY, SOURCE, TARGET_BINARY, TARGET)
    edges = Rows.join(ends, places.types(traces), traces.select(COUNT)).summed(5)
    _, sites = edges.select(0, 1).distinct()
    totals = Rows.join(sites, edges.select(5)).summed(1).select(1).take(sites)
    rows = Rows.join(edges, totals, sites).sorted(6, 7, 5, descending=True)
    return View(rows, 5, rows.total(5), describe)


def loops(profile: Profile, places: Symbolizer) -> View:
    def describe(top: Rows) -> Columns:
        return {
            "iterations": top.column(2),
            "entries": top.column(3),
            "trip_count": [turns / entries if entries else None for *_, turns, entries, _ in top],
            "depth": top.column(4),
            **_place(places, top.select(0, 1), "head"),
        }

    found = find_loops(profile.traces, places)
    return View.ranked(Rows.of((word for loop in found for word in loop), 5), 2, describe)


def paths(profile: Profile, places: Symbolizer, sequences: Rows) -> View:
    """`sequences` are rows of numbers in the profile's traces, each with a count."""
    length = sequences.width - 1
    edges, numbers = profile.traces.select(SOURCE_BINARY, SOURCE, TARGET_BINARY, TARGET).distinct()

    def describe(top: Rows) -> Columns:
        used, words = Rows(1, top.select(*range(length)).data).distinct()
        names: list[str] = []
        for first in range(0, len(used), _NAMED_AT_ONCE):
            taken = edges.take(Rows.of(used.words[first : first + _NAMED_AT_ONCE]))
            ends = [places.offset_names(places.locate(taken.select(at, at + 1))) for at in (0, 2)]
            names += map(" -> ".join, zip(*ends, strict=True))
        return {
            "count": top.column(length),
            "dso": labels(edges.take(top.select(0)).select(0), places.dso),
            "path": Phrases(Rows(length, words.data), names, " ... "),
        }

    return View.ranked(sequences.translated(length, numbers).summed(length), length, describe)


def edge_ends(places: Symbolizer, rows: Rows, source_name: str) -> Columns:
    """For rows that start with a source and a target, each a binary and a position."""
    source = _place(places, rows.select(0, 1), source_name, "_from")
    return source | _place(places, rows.select(2, 3), "target", "_to")


def _of_types(profile: Profile, places: Symbolizer, wanted: Iterable[BranchType]) -> Rows:
    traces = profile.with_sources()
    kinds = places.types(traces)
    return traces.where(Rows.join(*(kinds.between(kind, kind) for kind in wanted)))


def _place(places: Symbolizer, rows: Rows, name: str, suffix: str = "") -> Columns:
    located = places.locate(rows)
    return {
        f"dso{suffix}": labels(rows.select(0), places.dso),
        f"address{suffix}": _addresses(located),
        name: places.offset_names(located),
    }


def _addresses(located: Rows) -> list[str]:
    return hexadecimal(located.select(3))

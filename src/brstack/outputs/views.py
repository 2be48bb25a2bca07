"""The views that `report` draws from a profile: one function for each `--view`."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from brstack.model.branch import CALLS, BranchType
from brstack.profile.counts import CROSSES_2M, CROSSES_4K, SOURCE, TARGET, Profile
from brstack.profile.grouping import Grouping, Value
from brstack.profile.symbolizer import Phrases, Symbolizer, hexadecimal, labels, type_name
from brstack.util.rows import VALUE, Rows

Columns = dict[str, Sequence[Value]]

_INDIRECT = (BranchType.IND, BranchType.IND_CALL)
_NAMED_AT_ONCE = 1 << 14


class View(NamedTuple):
    """A report's rows in order, and a way to name only as many of them as will be shown.

    Each row's share of the whole is its column `weight`, out of `total`. `basis` says what those
    count, as in `a share of calls`.
    """

    rows: Rows
    weight: str
    total: int
    describe: Callable[[Rows], Columns]
    basis: str

    @classmethod
    def ranked(
        cls, rows: Rows, weight: str, describe: Callable[[Rows], Columns], basis: str
    ) -> "View":
        rows = rows.sorted(weight, descending=True)
        return cls(rows, weight, rows.total(weight), describe, basis)


def groups(grouping: Grouping, basis: str = "taken branches") -> View:
    def describe(top: Rows) -> Columns:
        return {"count": top.column("count"), **grouping.values(top)}

    rows = grouping.finish()
    return View(rows, "count", rows.total("count"), describe, basis)


def calls(profile: Profile, symbolizer: Symbolizer) -> View:
    grouping = Grouping(("dso_from", "symbol_from", "dso_to", "symbol_to"), symbolizer)
    grouping.add(symbolizer.of_types(profile.with_sources(), CALLS))
    return groups(grouping, "calls")


def types(profile: Profile, symbolizer: Symbolizer) -> View:
    """As in perf, the shares are of the branches that have a type and a source."""
    edges = profile.with_sources()
    kinds = symbolizer.types(edges)
    crossings = edges["detail"].bits(0, CROSSES_4K | CROSSES_2M)
    counts: Counter[str] = Counter()
    extras: Counter[str] = Counter()
    rows = Rows.join(kinds, crossings, edges["source", "target", "count"])
    for kind, crossing, source, target, count in rows.where(kinds):
        counts[type_name(kind)] += count
        if kind == BranchType.COND:
            extras["COND_FWD" if target > source else "COND_BWD"] += count
        if crossing:
            extras["CROSS_4K" if crossing == CROSSES_4K else "CROSS_2M"] += count
    listed = counts.most_common() + sorted(extras.items())

    def describe(top: Rows) -> Columns:
        return {"count": top.column("count"), "type": [listed[at][0] for at in top.column("at")]}

    rows = Rows.join(at=Rows.of(range(len(listed))), count=Rows.of(count for _, count in listed))
    return View(rows, "count", counts.total(), describe, "taken branches of a known type")


def blocks(profile: Profile, symbolizer: Symbolizer, weight: str = "count") -> View:
    def describe(top: Rows) -> Columns:
        starts = symbolizer.locate(top["binary", "start"])
        return {
            "count": top.column("count"),
            "cycles": [cycles or None for cycles in top.column("cycles")],
            "average_cycles": [spent / n if spent else None for spent, n in top["cycles", "count"]],
            "dso": labels(top["binary"], symbolizer.dso),
            "start": hexadecimal(starts["address"]),
            "end": hexadecimal(symbolizer.locate(top["binary", "end"])["address"]),
            "block": symbolizer.offset_names(starts),
        }

    basis = "runs of blocks" if weight == "count" else weight
    return View.ranked(profile.ranges(), weight, describe, basis)


def cycles(profile: Profile, symbolizer: Symbolizer) -> View:
    return blocks(profile, symbolizer, weight="cycles")


def mispredicts(profile: Profile, symbolizer: Symbolizer) -> View:
    def describe(top: Rows) -> Columns:
        return {
            "mispredicts": top.column("mispredicts"),
            "taken": top.column("count"),
            "percent_of_taken": _percentages(top["mispredicts", "count"]),
            **_place(symbolizer, top[SOURCE], "branch"),
        }

    rows = profile.with_sources()[*SOURCE, "count", "mispredicts"].summing("count", "mispredicts")
    return View.ranked(rows.where(rows["mispredicts"]), "mispredicts", describe, "mispredictions")


def indirect(profile: Profile, symbolizer: Symbolizer) -> View:
    """The busiest sites come first, each with its targets."""

    def describe(top: Rows) -> Columns:
        return {
            "count": top.column("count"),
            "percent_of_site": _percentages(top["count", "site_count"]),
            "type": labels(top["type"], type_name),
            **edge_ends(symbolizer, top, "site"),
        }

    edges = symbolizer.of_types(profile.with_sources(), _INDIRECT)
    edges = Rows.join(edges[*SOURCE, *TARGET], symbolizer.types(edges), edges["count"])
    edges = edges.summing("count")
    _, sites = edges[SOURCE].distinct()
    site_counts = Rows.join(sites, edges["count"]).summing("count")["count"].take(sites)
    rows = Rows.join(edges, site_count=site_counts, site=sites)
    rows = rows.sorted("site_count", "site", "count", descending=True)
    return View(rows, "count", rows.total("count"), describe, "indirect calls and jumps")


def loops(profile: Profile, symbolizer: Symbolizer) -> View:
    from brstack.profile.loops import Loop, find_loops

    def describe(top: Rows) -> Columns:
        return {
            "iterations": top.column("iterations"),
            "entries": top.column("entries"),
            "trip_count": [turns / n if n else None for turns, n in top["iterations", "entries"]],
            "depth": top.column("depth"),
            **_place(symbolizer, top["binary", "head"], "head"),
        }

    words = (word for loop in find_loops(profile, symbolizer) for word in loop)
    return View.ranked(Rows.of(words, Loop._fields), "iterations", describe, "loop iterations")


def paths(profile: Profile, symbolizer: Symbolizer) -> View:
    steps = profile.paths.columns[:-1]
    branches, numbers = profile.edges[*SOURCE, *TARGET].distinct()

    def describe(top: Rows) -> Columns:
        used, words = Rows(VALUE, top[steps].data).distinct()
        names: list[str] = []
        for first in range(0, len(used), _NAMED_AT_ONCE):
            taken = branches.take(Rows.of(used.words[first : first + _NAMED_AT_ONCE]))
            ends = (symbolizer.locate(taken[end]) for end in (SOURCE, TARGET))
            names += map(" -> ".join, zip(*map(symbolizer.offset_names, ends), strict=True))
        return {
            "count": top.column("count"),
            "dso": labels(branches.take(top[steps[0]])["source_binary"], symbolizer.dso),
            "path": Phrases(Rows(steps, words.data), names, " ... "),
        }

    rows = profile.paths.translated(numbers).summing("count")
    return View.ranked(rows, "count", describe, "runs of paths")


def edge_ends(symbolizer: Symbolizer, edges: Rows, source_name: str) -> Columns:
    source = _place(symbolizer, edges[SOURCE], source_name, "_from")
    return source | _place(symbolizer, edges[TARGET], "target", "_to")


def _place(symbolizer: Symbolizer, places: Rows, name: str, suffix: str = "") -> Columns:
    located = symbolizer.locate(places)
    return {
        f"dso{suffix}": labels(located["binary"], symbolizer.dso),
        f"address{suffix}": hexadecimal(located["address"]),
        name: symbolizer.offset_names(located),
    }


def _percentages(pairs: Rows) -> list[float]:
    return [100 * part / max(whole, 1) for part, whole in pairs]

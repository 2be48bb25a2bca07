"""Compares two recordings or profiles."""

import os
from collections.abc import Callable, Sequence

from brstack.api.paths import Path
from brstack.api.profile import load_profile
from brstack.model.errors import BrstackError, UsageError, warn
from brstack.outputs.table import Report
from brstack.outputs.views import Columns, edge_ends
from brstack.profile.counts import Profile
from brstack.profile.grouping import PROFILE_KEYS, Grouping, Value, parse_keys
from brstack.profile.overlap import overlap, with_common_binaries
from brstack.profile.selection import EVERYTHING, Only
from brstack.profile.symbolizer import Symbolizer
from brstack.symbols.images import Images
from brstack.symbols.options import DEFAULT_OPTIONS, SymbolOptions
from brstack.util.numbering import Numbering
from brstack.util.rows import Rows

_Counted = tuple[list[Rows], Callable[[Rows], Columns]]


class Difference(Report):
    """The result of `diff`: a report whose first rows are those whose share moved most."""

    @property
    def overlap(self) -> float:
        """The sum over all edges of the smaller of the two shares: 1 if equal, 0 if disjoint."""
        return float(self.facts["overlap_percent"] or 0) / 100


def diff(
    first: Path | Profile,
    second: Path | Profile,
    *,
    sort: str | Sequence[str] | None = None,
    limit: int | None = 20,
    only: Only = EVERYTHING,
    symbols: SymbolOptions = DEFAULT_OPTIONS,
) -> Difference:
    """Compares edges by build id and address, or, with `sort`, groups of them by name."""
    keys = [] if sort is None else parse_keys(sort, ())
    if only.picks_samples or set(keys) - set(PROFILE_KEYS):
        raise UsageError(f"a diff compares sums, whose keys are {', '.join(PROFILE_KEYS)}")
    if limit is not None and limit < 0:
        raise UsageError("a limit must be at least 0")
    sources = first, second
    loaded = [source if isinstance(source, Profile) else load_profile(source) for source in sources]
    profiles = with_common_binaries(*loaded)
    symbolizer = Symbolizer(profiles[0].binaries, Images(symbols, embedded=profiles[0].embedded))
    only.warn_of_misses(profiles[0].samples, symbolizer)
    chosen = [p._replace(edges=only.edges(p.with_sources(), symbolizer)) for p in profiles]
    for source, profile in zip(sources, chosen, strict=True):
        if not profile.edges.total("count"):
            name = "a profile" if isinstance(source, Profile) else os.fspath(source)
            raise BrstackError(f"{name} has no branches to compare")
    if not keys:
        _warn_of_rebuilds(*loaded)
    tables, describe = _by_name(chosen, keys, symbolizer) if keys else _by_edge(chosen, symbolizer)
    result = overlap(*tables)
    rows = result.rows.head(limit or None)
    counts = [rows.column("count_a"), rows.column("count_b")]
    a, b = ([100 * n / result.totals[side] for n in counts[side]] for side in (0, 1))
    columns: Columns = {
        "change": [after - before for before, after in zip(a, b, strict=True)],
        "percent_a": a,
        "percent_b": b,
        "count_a": counts[0],
        "count_b": counts[1],
    }
    facts: dict[str, Value] = {
        "overlap_percent": 100 * result.value,
        "branches_a": result.totals[0],
        "branches_b": result.totals[1],
    }
    return Difference(columns | describe(rows), facts, len(result.rows))


def _by_edge(profiles: list[Profile], symbolizer: Symbolizer) -> _Counted:
    tables = [profile.branch_counts() for profile in profiles]
    return tables, lambda rows: edge_ends(symbolizer, rows, "source")


def _by_name(profiles: list[Profile], keys: list[str], symbolizer: Symbolizer) -> _Counted:
    number: Numbering[tuple[Value, ...]] = Numbering()
    tables, grouped = [], []
    for profile in profiles:
        grouping = Grouping(keys, symbolizer)
        grouping.add(profile.edges)
        groups = grouping.finish()
        grouping.note_overloads(groups)
        grouped.append((grouping, groups))
    for grouping, groups in grouped:
        names = Rows.of(map(number, zip(*grouping.values(groups).values(), strict=True)))
        tables.append(Rows.join(name=names, count=groups["count"]))

    def describe(rows: Rows) -> Columns:
        values = [number.values[name] for name in rows.column("name")]
        return {key: [row[at] for row in values] for at, key in enumerate(keys)}

    return tables, describe


def _warn_of_rebuilds(first: Profile, second: Profile) -> None:
    ids = [{b.build_id: os.path.basename(b.path) for b in p.binaries} for p in (first, second)]
    own = [
        {name for key, name in ids[at].items() if key and key not in ids[1 - at]} for at in (0, 1)
    ]
    if rebuilt := sorted(own[0] & own[1]):
        warn(
            f"{', '.join(rebuilt)}: the builds differ, so no edge is shared; "
            "compare by name with --sort symbol_from,symbol_to"
        )

"""Compares two recordings or profiles."""

import math
import os
from collections import Counter
from collections.abc import Callable, Sequence

from brstack.api.paths import Path
from brstack.api.profile import load_profile
from brstack.model.errors import BrstackError, UsageError, warn
from brstack.outputs.difference import Difference
from brstack.outputs.views import Columns, edge_ends
from brstack.profile.across_builds import ByName
from brstack.profile.counts import TARGET, Profile
from brstack.profile.function_names import ProfileImages
from brstack.profile.functions import FunctionProfile
from brstack.profile.grouping import PROFILE_KEYS, Grouping, Value, parse_keys
from brstack.profile.overlap import overlap, with_common_binaries
from brstack.profile.selection import EVERYTHING, Only
from brstack.profile.symbolizer import Symbolizer
from brstack.symbols.options import DEFAULT_OPTIONS, SymbolOptions
from brstack.util.numbering import Numbering
from brstack.util.rows import Rows

VIEWS = ("edges", "functions")

_Counted = tuple[list[Rows], Callable[[Rows], Columns]]


def diff(
    first: Path | Profile,
    second: Path | Profile,
    *,
    view: str | None = None,
    fail_above: float | None = None,
    exclusive: bool = False,
    sort: str | Sequence[str] | None = None,
    limit: int | None = 20,
    only: Only = EVERYTHING,
    symbols: SymbolOptions = DEFAULT_OPTIONS,
) -> Difference:
    """Compares edges by build id and address, or, with `sort`, groups of them by name.

    The `functions` view compares the instructions of two exact inputs instead. `fail_above` chooses
    it, and sets the result's `failure` if they grew by more than that percentage. `exclusive` keeps
    only the rows that are in just one input.
    """
    view = view or ("edges" if fail_above is None else "functions")
    if view not in VIEWS:
        raise UsageError(f"unknown view {view!r}; the views are {', '.join(VIEWS)}")
    if fail_above is not None and not 0 <= fail_above < math.inf:
        raise UsageError(f"--fail-above takes a percentage of at least 0, not {fail_above}")
    if (sort is not None and view == "functions") or (fail_above is not None and view == "edges"):
        raise UsageError("--sort is for the edges view, and --fail-above for the functions view")
    keys = [] if sort is None else parse_keys(sort, ())
    if only.picks_samples or set(keys) - set(PROFILE_KEYS):
        raise UsageError(f"a diff compares sums, whose keys are {', '.join(PROFILE_KEYS)}")
    if limit is not None and limit < 0:
        raise UsageError("a limit must be at least 0")
    sources = first, second
    loaded = [source if isinstance(source, Profile) else load_profile(source) for source in sources]
    profiles = with_common_binaries(*loaded)
    names = ["a profile" if isinstance(each, Profile) else os.fspath(each) for each in sources]
    symbolizer = Symbolizer(profiles[0].binaries, ProfileImages(profiles[0], symbols))
    only.warn_of_misses(profiles[0].samples, symbolizer)
    shared = set.intersection(*({each.identity for each in p.binaries} for p in loaded))
    inputs, by_name = list(zip(names, profiles, strict=True)), ByName(shared, only)
    short = [
        f"{name} is short: part of its program was not recorded" for name, p in inputs if p.is_short
    ]
    for complaint in short if fail_above is None else ():
        warn(complaint)
    if view == "functions":
        totals = [_instructions(*each, symbolizer, by_name) for each in inputs]
        result = _growth(totals[0], totals[1], by_name.dsos, limit, exclusive)
        if fail_above is not None:
            result.failure = short[0] if short else _excess(totals[0], totals[1], fail_above)
    else:
        if not keys:
            _warn_of_rebuilds(*loaded)
        result = _shares(inputs, keys, symbolizer, only, limit, exclusive)
        if not all(profile.is_exact for profile in profiles):
            return result
        each_side = [FunctionProfile(profile, symbolizer) for profile in profiles]
        totals = [by_name(f, f.totals(f.profile.edges[*TARGET, "count"])) for f in each_side]
    result.only_in_a, result.only_in_b = (
        [name for name, _ in own.most_common() if name not in other]
        for own, other in (totals, totals[::-1])
    )
    return result


def _instructions(
    name: str, profile: Profile, symbolizer: Symbolizer, by_name: ByName
) -> Counter[str]:
    from brstack.profile.costs import instructions_by_function

    if not profile.is_exact:
        raise UsageError(
            f"{name} holds samples, which give no total: make a count with `brstack count -o FILE`"
        )
    functions = FunctionProfile(profile, symbolizer)
    own, missing = instructions_by_function(functions)
    for binary in missing:
        why = symbolizer.image(binary).why_no_code()
        raise BrstackError(f"{name} is not a count, so its instructions need its code: {why}")
    if not (totals := by_name(functions, own)):
        raise BrstackError(f"{name} has no instructions to compare")
    return totals


def _growth(
    a: Counter[str], b: Counter[str], dsos: dict[str, str], limit: int | None, exclusive: bool
) -> Difference:
    changed = [
        name for name in a | b if (not (a[name] and b[name]) if exclusive else a[name] != b[name])
    ]
    shown = sorted(changed, key=lambda name: (a[name] - b[name], name))[: limit or None]
    before, after = a.total(), b.total()
    columns: Columns = {
        "change": [100 * (b[name] - a[name]) / before for name in shown],
        "growth": [b[name] - a[name] for name in shown],
        "instructions_a": [a[name] for name in shown],
        "instructions_b": [b[name] for name in shown],
        "dso": [dsos[name] for name in shown],
        "function": shown,
    }
    in_both = sum(min(a[name] * after, b[name] * before) for name in a)
    facts: dict[str, Value] = {
        "overlap_percent": 100 * in_both / (before * after),
        "instructions_a": before,
        "instructions_b": after,
        "change": 100 * (after - before) / before,
        "percent_of": "a's instructions",
    }
    return Difference(columns, facts, len(changed))


def _excess(a: Counter[str], b: Counter[str], percent: float) -> str:
    growth = 100 * (b.total() - a.total()) / a.total()
    if growth <= percent:
        return ""
    most = ", ".join(name for name, _ in (b - a).most_common(3))
    return f"instructions grew by {growth:.4g}%, which is above {percent:g}%; most in {most}"


def _shares(
    inputs: list[tuple[str, Profile]],
    keys: list[str],
    symbolizer: Symbolizer,
    only: Only,
    limit: int | None,
    exclusive: bool,
) -> Difference:
    chosen = [p._replace(edges=only.edges(p.with_sources(), symbolizer)) for _, p in inputs]
    for (name, _), profile in zip(inputs, chosen, strict=True):
        if not profile.edges.total("count"):
            raise BrstackError(f"{name} has no branches to compare")
        if exclusive and not profile.is_exact:
            raise UsageError(f"{name} holds samples, which cannot show that something never ran")
    tables, describe = _by_name(chosen, keys, symbolizer) if keys else _by_edge(chosen, symbolizer)
    result = overlap(*tables)
    listed = result.rows
    if exclusive:
        listed = listed.where(listed["count_a", "count_b"].equals(0))
    rows = listed.head(limit or None)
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
        "percent_of": "each input's own branches",
    }
    return Difference(columns | describe(rows), facts, len(listed))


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
            + ", or --view functions"
            * (first.is_exact and second.is_exact)
        )

"""`report`: ranks a recording's hot functions, branches, blocks, loops, calls or paths."""

import math
import os
from collections import Counter
from collections.abc import Sequence

from brstack.api.open import Recording
from brstack.api.paths import Path
from brstack.model.branch import TYPE_BITS, BranchType
from brstack.model.description import Description
from brstack.model.errors import UnsupportedError, UsageError, warn
from brstack.outputs import views
from brstack.outputs.table import Report
from brstack.outputs.views import View
from brstack.profile.build import build_profile
from brstack.profile.counts import CROSSES_2M, CROSSES_4K, Counting, Profile
from brstack.profile.function_names import ProfileImages
from brstack.profile.grouping import PROFILE_KEYS, Grouping, Value, detail_mask, parse_keys
from brstack.profile.merged_file import is_profile_file, read_profile_file
from brstack.profile.selection import EVERYTHING, Only, sample_contexts
from brstack.profile.symbolizer import Symbolizer
from brstack.profile.unnamed import warn_of_unnamed_code
from brstack.symbols.options import DEFAULT_OPTIONS, SymbolOptions
from brstack.util.rows import Rows

# Each is a function of outputs/views.py.
_OTHER_VIEWS = "types", "blocks", "cycles", "mispredicts", "calls", "indirect", "loops", "paths"
VIEWS = ("branches", "functions", *_OTHER_VIEWS)

_DEFAULT_KEYS = ("comm", "dso_from", "symbol_from", "symbol_to", "cycles")
_NEED_RANGES = ("blocks", "cycles", "loops", "paths")
_NEED_TYPES = ("types", "calls", "indirect", "loops")
_LONGEST_PATH = 32
_NEEDS_RECORDING = "needs a recording: a merged profile keeps only sums"

SortKeys = str | Sequence[str] | None


def report(
    source: Path | Profile = "perf.data",
    view: str = "branches",
    *,
    sort: SortKeys = None,
    limit: int | None = None,
    percent_limit: float = 0,
    only: Only = EVERYTHING,
    path_length: int = 4,
    symbols: SymbolOptions = DEFAULT_OPTIONS,
) -> Report:
    """One view of a recording, a merged profile or a Profile, with the hottest rows first.

    `sort` holds the keys of the `branches` view, or the order of `functions`. Rows past `limit`, or
    with a share under `percent_limit`, are left out.
    A path is `path_length` taken branches long.
    """
    if view not in VIEWS:
        raise UsageError(f"unknown view {view!r}; the views are {', '.join(VIEWS)}")
    if sort is not None and view not in ("branches", "functions"):
        raise UsageError(f"sort keys apply to the branches and functions views, not to {view}")
    if not 1 <= path_length <= _LONGEST_PATH:
        raise UsageError(f"a path is 1 to {_LONGEST_PATH} branches long, not {path_length}")
    if not isinstance(source, Profile) and is_profile_file(os.fspath(source)):
        source = read_profile_file(os.fspath(source)).profile
    if isinstance(source, Profile) and only.picks_samples:
        raise UsageError(f"a choice of samples {_NEEDS_RECORDING}")
    if view == "functions":
        return _functions(source, sort, limit, percent_limit, only, symbols)
    keeps_calls = False
    if isinstance(source, Profile):
        profile, drawn = source, _from_profile(source, view, sort, only, symbols)
    else:
        with Recording(source, symbols) as recording:
            profile, drawn = _from_recording(recording, view, sort, only, path_length)
            keeps_calls = recording.description.keeps_calls
    basis = drawn.basis if profile.is_exact else f"sampled {drawn.basis}"
    if keeps_calls:
        basis = "the entries of call stacks, which is not work done: see --view functions"
    elif not profile.contiguous:
        basis += " that the recording's filter kept"
    if only.dsos or only.functions:
        basis += ", in the chosen code"
    return _tabulate(drawn, _facts(view, profile, basis), limit, percent_limit)


def _facts(view: str, profile: Profile, basis: str) -> dict[str, Value]:
    if profile.is_short:
        warn("the counts are short: part of the program was not recorded")
    return {
        "view": view,
        "samples": None if profile.is_exact else profile.samples,
        "branches": profile.branches,
        "percent_of": basis,
    }


def _functions(
    source: Path | Profile,
    sort: SortKeys,
    limit: int | None,
    percent_limit: float,
    only: Only,
    symbols: SymbolOptions,
) -> Report:
    from brstack.api.function_profile import load_functions
    from brstack.outputs.function_view import ORDERS, function_view
    from brstack.profile.costs import costs_of

    order = ORDERS[0] if sort is None else sort if isinstance(sort, str) else ",".join(sort)
    if order not in ORDERS:
        raise UsageError(f"functions sort by one of {', '.join(ORDERS)}, not by {order!r}")
    description, functions = load_functions(
        source, symbols, only=only, with_stacks=True, with_tree=False
    )
    _check_events(only, description)
    profile, costs = functions.profile, costs_of(functions)
    only.warn_of_misses(profile.samples, functions.symbolizer)
    by_binary = Counter[int]()
    for function, cost in costs.own.items():
        by_binary[function.binary] += cost
    warn_of_unnamed_code(by_binary, functions.symbolizer, costs.basis)
    facts = _facts("functions", profile, costs.basis)
    facts["instructions"] = costs.total if costs.basis == "instructions" else None
    facts["percent_in_cut_stacks"] = 100 * costs.cut / costs.total if costs.cut else None
    drawn = function_view(functions, costs, order, only)
    return _tabulate(
        drawn, facts, limit, percent_limit, "inclusive" if order == "inclusive" else ""
    )


def _check_events(only: Only, description: Description) -> None:
    names = [event.name for event in description.events]
    for name in set(only.events) - set(names):
        raise UsageError(f"no event {name!r}; there are {', '.join(names)}")


def _tabulate(
    view: View, facts: dict[str, Value], limit: int | None, percent: float, limited: str = ""
) -> Report:
    """`percent` applies to the column `limited`, or else to the view's weight."""
    if (limit is not None and limit < 0) or not 0 <= percent <= 100:
        raise UsageError("a limit must be at least 0, and a percentage at most 100")
    rows = view.rows
    if percent:
        least = math.ceil(percent * view.total / 100)
        rows = rows.where(rows[limited or view.weight].between(least, view.total))
    rows = rows.head(limit or None)
    scale = 100 / max(view.total, 1)
    shares = [weight * scale for weight in rows.column(view.weight)]
    return Report({"percent": shares, **view.describe(rows)}, facts, len(view.rows))


def _from_profile(
    profile: Profile, view: str, sort: SortKeys, only: Only, symbols: SymbolOptions
) -> View:
    default = [key for key in _DEFAULT_KEYS if key in PROFILE_KEYS]
    keys = default if sort is None else parse_keys(sort, default)
    lost = [f"the sort key {key}" for key in keys if key not in PROFILE_KEYS]
    lost += ["the paths view"] if view == "paths" else []
    if lost:
        raise UsageError(f"{lost[0]} {_NEEDS_RECORDING}")
    symbolizer = Symbolizer(profile.binaries, ProfileImages(profile, symbols))
    if view != "branches":
        return _draw(view, profile, symbolizer, only)
    only.warn_of_misses(profile.samples, symbolizer)
    grouping = Grouping(keys, symbolizer)
    grouping.add(only.edges(profile.with_sources(), symbolizer))
    return views.groups(grouping)


def _from_recording(
    recording: Recording, view: str, sort: SortKeys, only: Only, path_length: int
) -> tuple[Profile, View]:
    recording.require_branches()
    events = recording.description.events
    _check_events(only, recording.description)
    several = sum("brstack" in event.fields for event in events) > 1
    default = ("event", *_DEFAULT_KEYS) if several else _DEFAULT_KEYS
    keys = default if sort is None else parse_keys(sort, default)
    spaces = recording.address_spaces()
    symbolizer = Symbolizer((), spaces.images)

    if view == "branches":
        grouping, by_binary = Grouping(keys, symbolizer), Counter[int]()

        def add(part: Profile) -> None:
            symbolizer.binaries = part.binaries
            edges = only.edges(part.edges, symbolizer)
            grouping.add(edges, part.contexts)
            by_binary.update(edges.totals_by("target_binary", "count"))

        contexts = sample_contexts(keys, only, events, spaces)
        counting = Counting(contexts, detail_mask(keys), every_entry=True)
        profile = build_profile(recording, spaces, counting, take_part=add)
        only.warn_of_misses(profile.samples, symbolizer)
        if any(key.startswith("symbol") for key in keys):
            warn_of_unnamed_code(by_binary, symbolizer)
        return profile, views.groups(grouping)

    counting = Counting(
        sample_contexts((), only, events, spaces) if only.picks_samples else None,
        TYPE_BITS | (CROSSES_4K | CROSSES_2M if view == "types" else 0),
        every_entry=view == "types",
        path_length=path_length if view == "paths" else 0,
    )
    profile = build_profile(recording, spaces, counting)
    symbolizer.binaries = profile.binaries
    return profile, _draw(view, profile, symbolizer, only)


def _draw(view: str, profile: Profile, symbolizer: Symbolizer, only: Only) -> View:
    if view in _NEED_RANGES and not profile.contiguous:
        raise UnsupportedError(
            f"the {view} view needs every taken branch, and this recording was filtered: "
            "record with -b"
        )
    only.warn_of_misses(profile.samples, symbolizer)
    if view != "paths":
        profile = profile._replace(edges=only.edges(profile.edges, symbolizer))
        if view != "types":
            warn_of_unnamed_code(profile.edges.totals_by("target_binary", "count"), symbolizer)
    elif (is_wanted := only.flags(profile.edges, symbolizer)) is not None:
        steps = [is_wanted.take(profile.paths[step]) for step in profile.paths.columns[:-1]]
        profile = profile._replace(paths=profile.paths.where(Rows.join(*steps)))
    if view == "cycles" and not profile.edges.total("cycles"):
        raise UnsupportedError("this recording has no cycle counts: only hardware records them")
    if view in _NEED_TYPES:
        untyped = symbolizer.of_types(profile.with_sources(), [BranchType.UNKNOWN])
        if count := untyped.total("count"):
            warn(
                f"this view may miss {count} branches that have no saved type and no code at hand: "
                "record with -j any,save_type, or give the binaries with --symfs or --binary"
            )
    drawn: View = getattr(views, view)(profile, symbolizer)
    return drawn

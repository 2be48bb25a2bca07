"""What each function costs, by the best measure that a recording has."""

from collections import Counter
from typing import NamedTuple

from brstack.model.errors import UnsupportedError, warn
from brstack.profile.counts import SOURCE
from brstack.profile.executed import executed_of
from brstack.profile.functions import Function, FunctionProfile

# With more of the ranges than this in code that is not at hand, instructions would mislead.
_MOST_MISSING = 0.01


class Costs(NamedTuple):
    """Each function's `own` part of a `total`. `basis` says what they count.

    Where there are call stacks, `inclusive` adds what its callees cost, and `cut` is the part whose
    stacks lack some frames.
    """

    basis: str
    total: int
    own: Counter[Function]
    inclusive: Counter[Function] | None = None
    cut: int = 0
    samples: Counter[Function] | None = None


def costs_of(functions: FunctionProfile) -> Costs:
    """By stacks if there are any; else by instructions; and without the code, by taken branches."""
    profile = functions.profile
    if functions.stacks is not None:
        return _by_stacks(functions)
    if not profile.contiguous:
        raise UnsupportedError(
            "functions cannot be ranked by a profile of filtered branches: "
            "give one of its recordings, or record with -b"
        )
    kind = "" if profile.is_exact else "sampled "
    own, missing = instructions_by_function(functions)
    lacking = missing.total() / max(profile.with_ranges().total("count"), 1)
    if missing:
        why = functions.symbolizer.image(missing.most_common(1)[0][0]).why_no_code()
        if lacking > _MOST_MISSING:
            warn(
                f"these are shares of branches, as {lacking:.0%} of the code is not at hand: {why}"
            )
        elif profile.is_exact:
            warn(f"the instructions of {missing.total():,} runs of code are left out: {why}")
    if own and lacking <= _MOST_MISSING:
        return Costs(kind + "instructions", own.total(), own)
    own = functions.totals(profile.with_sources()[*SOURCE, "count"])
    return Costs(kind + "taken branches", own.total(), own)


def instructions_by_function(functions: FunctionProfile) -> tuple[Counter[Function], Counter[int]]:
    """Also gives, by binary, the runs of ranges that are left out for lack of their code."""
    executed, missing = executed_of(functions.profile, functions.symbolizer)
    return functions.totals(executed["binary", "start", "instructions"]), missing


def _by_stacks(functions: FunctionProfile) -> Costs:
    stacks = functions.stacks
    assert stacks is not None
    own, samples, inclusive = (
        Counter(
            {
                each: n
                for each, n in zip(functions.frame_functions, column, strict=True)
                if each and n
            }
        )
        for column in map(stacks.totals.column, ("own", "samples", "inclusive"))
    )
    cut = stacks.totals.column("inclusive")[stacks.frames.index(None)]
    inclusive_if_known = inclusive if stacks.has_callers else None
    return Costs(stacks.basis, own.total(), own, inclusive_if_known, cut, samples or None)

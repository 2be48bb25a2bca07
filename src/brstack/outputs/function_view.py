"""The `functions` view of `report`: what each function costs, alone and with its callees."""

from collections import Counter

from brstack.model.errors import UsageError
from brstack.outputs.views import Columns, View
from brstack.profile.costs import Costs, instructions_by_function
from brstack.profile.counts import TARGET
from brstack.profile.functions import Function, FunctionProfile
from brstack.profile.selection import Only
from brstack.util.rows import Rows

ORDERS = ("own", "inclusive", "calls")


def function_view(functions: FunctionProfile, costs: Costs, order: str, only: Only) -> View:
    """The shares stay those of the whole, whichever functions are chosen."""
    profile, symbolizer = functions.profile, functions.symbolizer
    # A filter keeps only some calls, and a stack of calls repeats them.
    has_flow = profile.contiguous and len(profile.edges) > 0
    calls = functions.totals(functions.calls[*TARGET, "count"]) if has_flow else None
    instructions: Counter[Function] | None = None
    if costs.basis.endswith("instructions") and not costs.samples:
        instructions = costs.own
    elif costs.samples and has_flow:
        instructions, _ = instructions_by_function(functions)
    ranking = dict(zip(ORDERS, (costs.own, costs.inclusive, calls), strict=True))[order]
    if ranking is None:
        needed = "call stacks" if order == "inclusive" else "unfiltered branch stacks"
        raise UsageError(f"sorting by {order} needs {needed}")
    listed = [*{*costs.own, *(costs.inclusive or ())}]
    if only.dsos or only.functions:
        listed = [each for each in listed if only.wants(symbolizer, each.binary, each.symbol)]
    with_callees = costs.inclusive or costs.own
    listed.sort(key=lambda each: (-ranking[each], -with_callees[each], -costs.own[each], each))

    def describe(top: Rows) -> Columns:
        shown = [listed[at] for at in top.column("at")]
        scale = 100 / max(costs.total, 1)
        return {
            "inclusive_percent": [
                costs.inclusive[f] * scale if costs.inclusive else None for f in shown
            ],
            "samples": [costs.samples[each] if costs.samples else None for each in shown],
            "instructions": [instructions[each] if instructions else None for each in shown],
            "calls": [None if calls is None else calls[each] for each in shown],
            "dso": [symbolizer.dso(each.binary) for each in shown],
            "function": functions.names(shown),
        }

    rows = Rows.join(
        at=Rows.of(range(len(listed))),
        own=Rows.of(costs.own[each] for each in listed),
        inclusive=Rows.of(with_callees[each] for each in listed),
    )
    return View(rows, "own", costs.total, describe, costs.basis)

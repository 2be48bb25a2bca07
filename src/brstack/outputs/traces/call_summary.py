"""The tables that say which call was slow: of every function, or of one function's calls."""

from collections.abc import Sequence
from heapq import nlargest
from operator import itemgetter

from brstack.execution.call_rows import ROW, longer_than, of_labels
from brstack.execution.call_tally import CallTally
from brstack.execution.calls import CallStacks
from brstack.execution.replay import Execution
from brstack.model.errors import UsageError
from brstack.outputs.table import Report
from brstack.profile.grouping import Value

ORDERS = "time", "instructions", "calls"


def call_summary(
    execution: Execution, function: str | None, sort: str | None, limit: int | None
) -> Report:
    """By default, the longest in time come first. Without timestamps, all tie in that."""
    allowed = ORDERS if function is None else ORDERS[:2]
    if sort is not None and sort not in allowed:
        raise UsageError(f"cannot sort by {sort!r}: give one of {', '.join(allowed)}")
    if limit is not None and limit < 0:
        raise UsageError("a limit must be at least 0")
    if function is None:
        return _of_functions(execution, sort or "time", limit or None)
    return _of_calls(execution, function, sort != "instructions", limit or None)


def _of_functions(execution: Execution, sort: str, limit: int | None) -> Report:
    stacks, tally = CallStacks(execution), CallTally()
    for tid, rows in stacks.rows():
        tally.add(tid, rows, len(stacks.labels))

    def rank(label: int) -> tuple[int, int]:
        first = (
            tally.calls(label) if sort == "calls" else tally.longest(label, sort == "time").length
        )
        return first, tally.longest(label, False).length

    called = [label for label in range(len(stacks.labels)) if tally.calls(label)]
    labels = sorted(called, key=rank, reverse=True)[:limit]
    medians = tally.medians(labels)
    has_times = any(tally.longest(label, True).length for label in called)
    columns: dict[str, list[Value]] = {"calls": [tally.calls(label) for label in labels]}
    for by_time, unit in (True, "us"), (False, "insns"):
        records = [tally.longest(label, by_time) for label in labels]
        shown = _microseconds if by_time else int
        own: dict[str, list[Value]] = {
            f"median_{unit}": [shown(medians[label, by_time]) for label in labels],
            f"longest_{unit}": [shown(record.length) for record in records],
            f"tid_{unit}": [record.tid for record in records],
            f"range_{unit}": [_range(execution, record.start, record.end) for record in records],
        }
        columns |= {name: [None] * len(labels) for name in own} if by_time > has_times else own
    columns["binary"] = [stacks.labels[label].binary for label in labels]
    columns["function"] = [stacks.labels[label].name for label in labels]
    return Report(columns, {"calls": sum(map(tally.calls, called))}, len(called))


def _of_calls(execution: Execution, function: str, by_time: bool, limit: int | None) -> Report:
    stacks, tally = CallStacks(execution, function), CallTally()
    # Each call's rank, thread and row; and the rank that another needs, to be among the first.
    longest: list[tuple[tuple[int, int], int, tuple[int, ...]]] = []
    least = 0, 0
    for tid, every in stacks.rows():
        tally.add(tid, rows := of_labels(every, stacks.wanted_labels), 1)
        for row in ROW.iter_unpack(longer_than(rows, by_time, *least)):
            _, _, start, end, began, ended, _ = row
            longest.append(((by_time * (ended - began), end - start), tid, row))
        if limit and len(longest) > limit:
            longest = nlargest(limit, longest, key=itemgetter(0))
            least = longest[-1][0]
    if not longest:
        raise UsageError(f"nothing called {function!r}: check the name, and that it is not inlined")
    longest.sort(key=itemgetter(0), reverse=True)
    medians, has_times = tally.medians([0]), tally.longest(0, True).length > 0
    _, depths, starts, ends, began, ended, _ = zip(*(row for *_, row in longest), strict=True)
    times = [_microseconds(b - a) if has_times else None for a, b in zip(began, ended, strict=True)]
    columns: dict[str, Sequence[Value]] = {
        "us": times,
        "insns": [end - start for start, end in zip(starts, ends, strict=True)],
        "depth": depths,
        "tid": [tid for _, tid, _ in longest],
        "range": [_range(execution, *each) for each in zip(starts, ends, strict=True)],
    }
    facts: dict[str, Value] = {
        "calls": tally.calls(0),
        "median_us": _microseconds(medians[0, True]) if has_times else None,
        "median_insns": medians[0, False],
    }
    return Report(columns, facts, tally.calls(0))


def _microseconds(nanoseconds: int) -> Value:
    return nanoseconds / 1000


def _range(execution: Execution, start: int, end: int) -> str:
    """As `--range` takes it."""
    return f"{start - execution.origin}:{end - execution.origin or ''}"

"""Compares two threads, and describes the first branch at which they part."""

import json
from typing import NamedTuple

from brstack.execution.backtrace import BacktraceFrame, backtrace_lines, place_at
from brstack.execution.endings import ProcessEnd, instruction_text
from brstack.execution.parting.keys import place_of
from brstack.execution.parting.sides import OwnSide, Side
from brstack.execution.span import walk
from brstack.model.errors import BrstackError
from brstack.util.records import as_plain


class Way(NamedTuple):
    """What one thread did where the two part, as its instruction number `instruction`.

    `what` is "taken" or "not taken" for the branch that both reached, "elsewhere" if its next
    branch is another, or "ended". That branch leads from `source` to `target`.
    """

    tid: int
    instruction: int
    what: str
    source: BacktraceFrame | None = None
    target: BacktraceFrame | None = None
    ending: ProcessEnd | None = None

    def __str__(self) -> str:
        what = {
            "taken": f"taken, to {self.target}",
            "not taken": f"not taken, on to {self.target}",
            "elsewhere": f"its next branch is from {self.source} to {self.target}",
            "ended": f"its trace ends{f': {self.ending}' if self.ending else ''}",
        }
        return f"thread {self.tid}, instruction {self.instruction}: {what[self.what]}"


class Parting(NamedTuple):
    """The result of `diff --first`. `alike` counts the taken branches that came before.

    `branch` is the place of the first that differs, or None if none does. `text` is its
    instruction, and `stack` the call stack there in A.
    """

    alike: int
    a: Way
    b: Way
    branch: BacktraceFrame | None = None
    text: str = ""
    stack: tuple[BacktraceFrame, ...] = ()

    def to_json(self) -> str:
        return json.dumps(as_plain(self), indent=2)

    def __str__(self) -> str:
        ways = f"  A: {self.a}", f"  B: {self.b}"
        if self.branch is None:
            return "\n".join((f"All {self.alike:,} taken branches are alike.", *ways))
        heading = f"After {self.alike:,} taken branches that are alike, the runs part at"
        place = f"  {self.text and f'`{self.text}` in '}{self.branch}"
        return "\n".join(
            (heading, place, *ways, "The call stack in A:", *backtrace_lines(self.stack))
        )


def first_parting(a: OwnSide, b: Side) -> Parting:
    alike = 0
    while all(going := [a.advance(), b.advance()]):
        alike += a.cursor.match(b.cursor)
        if not (a.cursor.is_spent or b.cursor.is_spent):
            break
    stops = _Stop(a, going[0]), _Stop(b, going[1])
    if not any(going):
        return Parting(alike, stops[0].way(None), stops[1].way(None))
    _require_one_build(*stops)
    # If one fell through a branch that the other took, that came first.
    order = stops[::-1] if not going[0] or (going[1] and stops[0].passed(stops[1])) else stops
    first, other = order
    source, passed = first.span.source, other.passed(first)
    text = instruction_text(first.table, source)
    is_shared = first.place == other.place and other.is_going
    own = first.way(source, "taken" if passed or is_shared else "elsewhere")
    if passed:
        others = other.way(passed, "not taken")
    else:
        others = other.way(other.span.source, "taken" if is_shared else "elsewhere")
    in_a = source if first is stops[0] else passed or (other.span.source if going[0] else None)
    ways = (own, others) if first is stops[0] else (others, own)
    return Parting(
        alike, *ways, place_at(first.table.space, source), text, tuple(a.backtrace(in_a))
    )


class _Stop:
    """A thread in the span of its next branch that counts, or in its last span."""

    def __init__(self, side: Side, is_going: bool) -> None:
        self.is_going, self._side = is_going, side
        self.span, self._first = side.here()
        self.table = side.images.table(side.stretch.pid)
        self.place = place_of(self.table.space, self.span.source)

    def passed(self, other: "_Stop") -> int:
        """This thread's address of the other's branch, if it fell through that; or else 0."""
        address = self.span.source - self.place[1] + other.place[1]
        is_within = self.span.start <= address < self.span.source
        return address if is_within and self.place[0] == other.place[0] else 0

    def way(self, address: int | None, what: str = "") -> Way:
        tid, space = self._side.stretch.tid, self.table.space
        if address is None or not (self.is_going or what == "not taken"):
            ending = self._side.endings.end_of(self._side.stretch.pid)
            return Way(tid, self._first + self.span.instructions, "ended", ending=ending)
        target = self.span.target
        if what == "not taken":
            target = address + (block.sizes[0] if (block := self.table.block(address)) else 0)
        before = len(walk(self.table, self.span.start, None, address).sizes)
        return Way(
            tid, self._first + before, what, place_at(space, address), place_at(space, target)
        )


def _require_one_build(*stops: _Stop) -> None:
    builds: dict[str, bytes] = {}
    for stop in stops:
        for region in filter(
            None, map(stop.table.space.find, (stop.span.source, stop.span.target))
        ):
            name, build_id = region.image.short_name, region.image.build_id
            if builds.setdefault(name, build_id) != build_id:
                raise BrstackError(
                    f"the traces are of different builds of {name}, whose branches cannot be "
                    "compared: leave it out with --dsos, or compare by name with `diff --sort`"
                )

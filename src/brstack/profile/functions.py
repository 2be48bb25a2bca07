"""The functions that a profile touches, and how hot each is."""

from collections import Counter, defaultdict
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from brstack.model.branch import CALLS, JUMPS, TYPE_SHIFT, BranchType
from brstack.profile.counts import SOURCE, TARGET, BinaryNumbers, Profile
from brstack.profile.symbolizer import IN_SYMBOL, Symbolizer
from brstack.symbols.image import NO_SYMBOLS
from brstack.symbols.table import locate
from brstack.util.numbering import Numbering
from brstack.util.rows import ALL_BITS, Rows, shift_table

if TYPE_CHECKING:
    from brstack.profile.stacks import Stacks

_UNNAMED = "[unknown]"
# These lead to a function's start after a page fault or an interrupt there.
_RESUMPTIONS = BranchType.ERET, BranchType.SYSRET


class Function(NamedTuple):
    """A function of one of a profile's binaries.

    `start` and `end` are offsets. A stripped binary's functions have no `symbol`.

    All of a binary's code that lies in no known function makes one more, whose `end` is 0.
    """

    binary: int
    symbol: int = 0
    start: int = 0
    end: int = 0


class FunctionStats(NamedTuple):
    """How hot one function is.

    `branches` were taken in the function. `calls` are its entries, by a call or a tail call.
    """

    function: Function
    branches: int
    calls: int
    mispredicts: int
    cycles: int


class FunctionProfile:
    """A profile, and perhaps its recording's call stacks, summed by function.

    `why_no_stacks` is the error, if a trace's could not be followed.
    """

    def __init__(
        self, profile: Profile, symbolizer: Symbolizer, stacks: "Stacks | None" = None
    ) -> None:
        if stacks is not None:
            numbers = BinaryNumbers()
            profile, stacks = numbers.renumbered(profile), stacks.renumbered(numbers)
            profile, symbolizer.binaries = (
                profile._replace(binaries=stacks.binaries),
                stacks.binaries,
            )
        self.profile, self.symbolizer, self.stacks = profile, symbolizer, stacks
        self.why_no_stacks = ""
        self._numbers: Numbering[Function] = Numbering()
        self._unnamed = symbolizer.unnamed
        self._parts: defaultdict[Function, set[Function]] = defaultdict(set)

    @cached_property
    def hottest(self) -> list[FunctionStats]:
        edges = self._edges
        own = edges.where(edges[SOURCE])
        branches, missed = own.totals_by("leaves", "count"), own.totals_by("leaves", "mispredicts")
        calls, cycles = (
            self.calls.totals_by("enters", "count"),
            edges.totals_by("enters", "cycles"),
        )
        stats = [
            FunctionStats(self._numbers.values[n], branches[n], calls[n], missed[n], cycles[n])
            for n in branches.keys() | cycles.keys()
        ]
        return sorted(stats, key=lambda each: (-each.branches, each.function))

    def totals(self, rows: Rows) -> Counter[Function]:
        """Takes rows of a place and a number, and sums the numbers by function."""
        rows = rows.named("binary", "offset", "value")
        sums = Rows.join(rows["value"], number=self._numbered(rows["binary", "offset"]))
        totals = sums.where(sums["value"]).totals_by("number", "value")
        return Counter({self._numbers.values[number]: total for number, total in totals.items()})

    @cached_property
    def frame_functions(self) -> list[Function | None]:
        """The function of each of the stacks' frames that is a place."""
        frames = self.stacks.frames if self.stacks else []
        words = (word for frame in frames if isinstance(frame, tuple) for word in frame)
        numbers = iter(self._numbered(Rows.of(words, ("binary", "offset"))).words)
        functions = self._numbers.values
        return [functions[next(numbers)] if isinstance(at, tuple) else None for at in frames]

    def names(self, functions: list[Function]) -> list[str]:
        """Names that are shown together, so that overloads get their parameters."""
        rows = Rows.of((word for each in functions for word in (*each[:2], 0)), IN_SYMBOL)
        self.symbolizer.note_overloads(rows)
        names = zip(functions, self.symbolizer.function_names(rows), strict=True)
        return [name if each.symbol else self.name(each) for each, name in names]

    def at(self, binary: int, offset: int) -> Function:
        return self._whole(self._part_at(binary, offset))

    def parts(self, function: Function) -> list[Function]:
        """One of the `hottest` functions, and then those of its cold parts that ran."""
        return [function, *sorted(self._parts[function] - {function})]

    def _part_at(self, binary: int, offset: int) -> Function:
        symbol = self.symbolizer.image(binary).symbols.find(offset)
        return self._function(binary, symbol, 0 if symbol else self._unnamed(binary).find(offset))

    def address(self, binary: int, offset: int) -> int:
        """As objdump shows it, or the offset if the binary is not at hand."""
        address = self.symbolizer.image(binary).address_of(offset)
        return offset if address is None else address

    def name(self, function: Function) -> str:
        if function.symbol:
            return self.symbolizer.symbol_name(function.binary, function.symbol)
        return hex(self.address(function.binary, function.start)) if function.end else _UNNAMED

    def place_name(self, binary: int, offset: int, seen_from: int) -> str:
        """`symbol+0x1f`, or the address, and then the binary unless that is `seen_from`."""
        function = self._part_at(binary, offset)
        inside = offset - function.start
        name = hex(self.address(binary, offset))
        if function.symbol:
            name = self.symbolizer.part_name(binary, function.symbol)
            name += f"+{inside:#x}" if inside else ""
        return name if binary == seen_from else f"{name} ({self.symbolizer.dso(binary)})"

    @cached_property
    def _edges(self) -> Rows:
        """The profile's edges, with the numbers of the functions that each leaves and enters."""
        edges = self.profile.edges
        leaves, enters = self._numbered(edges[SOURCE]), self._numbered(edges[TARGET])
        return Rows.join(edges, leaves=leaves, enters=enters)

    def _numbered(self, places: Rows) -> Rows:
        symbols = self.symbolizer.locate(places)["binary", "symbol"]
        nameless = places.masked(symbols["symbol"].equals(0)).named("binary", "offset")
        tables = [NO_SYMBOLS] * len(self.symbolizer.binaries)
        for (binary,) in nameless["binary"].summing():
            tables[binary] = self._unnamed(binary)
        unnamed = locate(nameless, tables, [shift_table([])] * len(tables))["symbol"]
        return Rows.join(symbols, unnamed).map(self._number)

    def _number(self, binary: int, symbol: int, unnamed: int) -> int:
        part = self._function(binary, symbol, unnamed)
        whole = self._whole(part)
        if whole != part:
            self._parts[whole].add(part)
        return self._numbers(whole)

    def _whole(self, part: Function) -> Function:
        symbol = part.symbol and self.symbolizer.image(part.binary).symbols.whole(part.symbol)
        return part if symbol == part.symbol else self._function(part.binary, symbol, 0)

    @cached_property
    def calls(self) -> Rows:
        """The edges that enter a function. A loop back to a function's start does not."""
        edges = self._edges.where(self._edges["source"])
        starts = Rows.of(f.start if f.end else ALL_BITS for f in self._numbers.values)
        at_start = starts.take(edges["enters"]).differs(edges["target"]).equals(0)
        # On POWER, a call may skip a function's first instructions.
        saved_as_call = edges["detail"].bits(TYPE_SHIFT, 15).map(CALLS.__contains__)
        edges = edges.where(Rows.join(at_start, saved_as_call))
        types = self.symbolizer.types(edges)
        no_jump = types.map(lambda kind: kind not in JUMPS)
        enters = Rows.join(no_jump, edges["leaves"].differs(edges["enters"]))
        return edges.where(enters.masked(types.map(lambda kind: kind not in _RESUMPTIONS)))

    def _function(self, binary: int, symbol: int, unnamed: int) -> Function:
        if symbol:
            symbols = self.symbolizer.image(binary).symbols
            symbol = symbols.outermost(symbol)
            return Function(binary, symbol, symbols.start(symbol), symbols.end(symbol))
        if unnamed:
            table = self._unnamed(binary)
            return Function(binary, 0, table.start(unnamed), table.end(unnamed))
        return Function(binary)

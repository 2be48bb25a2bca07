"""The functions that a profile touches, and how hot each is."""

from functools import cache, cached_property
from typing import NamedTuple

from brstack.model.branch import TYPE_SHIFT, BranchType
from brstack.profile.counts import (
    COUNT,
    CYCLES,
    DETAIL,
    MISPREDICTS,
    SOURCE,
    SOURCE_BINARY,
    TARGET,
    TARGET_BINARY,
    Profile,
)
from brstack.profile.symbolizer import Numbering, Symbolizer
from brstack.symbols.image import NO_SYMBOLS
from brstack.symbols.table import locate
from brstack.symbols.unwind import unnamed_functions
from brstack.util.rows import ALL_BITS, Rows

_UNNAMED = "[unknown]"


class Function(NamedTuple):
    """`start` and `end` are positions. A stripped binary's functions have no `symbol`.

    All of a binary's code that lies in no known function makes one more, whose `end` is 0.
    """

    binary: int
    symbol: int = 0
    start: int = 0
    end: int = 0


class FunctionStats(NamedTuple):
    """`branches` were taken in the function. `calls` are its entries, by a call or a tail call."""

    function: Function
    branches: int
    calls: int
    mispredicts: int
    cycles: int


class FunctionTable:
    def __init__(self, profile: Profile, places: Symbolizer) -> None:
        self.profile, self.places = profile, places
        self._numbers: Numbering[Function] = Numbering()
        self._unnamed = cache(lambda binary: unnamed_functions(places.image(binary).elf))

    @cached_property
    def hottest(self) -> list[FunctionStats]:
        traces, functions = self.profile.traces, self._numbers.values
        leaves, enters = self._ends
        known = traces.select(SOURCE_BINARY, SOURCE)
        own = Rows.join(leaves, traces.select(COUNT, MISPREDICTS)).where(known).summed(1)
        taken = {number: (count, missed) for number, count, missed in own}
        cycles = _as_dict(Rows.join(enters, traces.select(CYCLES)))
        calls = _as_dict(self._calls.select(1, 2))
        heats = []
        for number in taken.keys() | cycles.keys():
            count, missed = taken.get(number, (0, 0))
            called, spent = calls.get(number, 0), cycles.get(number, 0)
            heats.append(FunctionStats(functions[number], count, called, missed, spent))
        return sorted(heats, key=lambda heat: (-heat.branches, heat.function))

    def call_counts(self) -> list[tuple[Function, Function, int]]:
        """Each caller and callee, with the number of calls."""
        counted, functions = self._calls.summed(2), self._numbers.values
        return [(functions[caller], functions[callee], n) for caller, callee, n in counted]

    def at(self, binary: int, position: int) -> Function:
        symbol = self.places.image(binary).symbols.find(position)
        return self._function(binary, symbol, 0 if symbol else self._unnamed(binary).find(position))

    def address(self, binary: int, position: int) -> int:
        """As objdump shows it, or the position if the binary is not at hand."""
        address = self.places.image(binary).address_of(position)
        return position if address is None else address

    def name(self, function: Function) -> str:
        if function.symbol:
            return self.places.symbol_name(function.binary, function.symbol)
        return hex(self.address(function.binary, function.start)) if function.end else _UNNAMED

    def place_name(self, binary: int, position: int, seen_from: int) -> str:
        """`symbol+0x1f`, or the address, and then the binary unless that is `seen_from`."""
        function = self.at(binary, position)
        offset = position - function.start
        name = hex(self.address(binary, position))
        if function.symbol:
            name = self.name(function) + (f"+{offset:#x}" if offset else "")
        return name if binary == seen_from else f"{name} ({self.places.dso(binary)})"

    @cached_property
    def _ends(self) -> tuple[Rows, Rows]:
        """The numbers of the functions that each trace leaves and enters."""
        traces = self.profile.traces
        sources = self._numbered(traces.select(SOURCE_BINARY, SOURCE))
        return sources, self._numbered(traces.select(TARGET_BINARY, TARGET))

    def _numbered(self, places: Rows) -> Rows:
        symbols = self.places.locate(places).select(0, 1)
        nameless = places.masked(symbols.select(1).between(0, 0))
        tables = [NO_SYMBOLS] * len(self.places.binaries)
        for (binary,) in nameless.select(0).summed(1):
            tables[binary] = self._unnamed(binary)
        unnamed = locate(nameless, tables, [Rows(3)] * len(tables)).select(1)
        return Rows.join(symbols, unnamed).map(lambda *at: self._numbers(self._function(*at)))

    @cached_property
    def _calls(self) -> Rows:
        """Rows of caller, callee and count. A loop back to a function's start is not a call."""
        traces, (leaves, enters) = self.profile.traces, self._ends
        starts = Rows.of(f.start if f.end else ALL_BITS for f in self._numbers.values).take(enters)
        at_start = Rows.of(map(int.__eq__, starts.words, traces.select(TARGET).words))
        # On POWER, a call may skip a function's first instructions.
        recorded = traces.select(DETAIL).bits(TYPE_SHIFT, 15)
        wanted = Rows.join(at_start, recorded.between(BranchType.CALL, BranchType.IND_CALL))
        rows = Rows.join(leaves, enters, traces.select(COUNT)).where(wanted)
        entries = traces.where(wanted)
        jumps = self.places.types(entries).between(BranchType.COND, BranchType.IND)
        kept = Rows.join(rows.select(0, 1), jumps, entries.select(SOURCE).between(0, 0)).map(
            lambda caller, callee, jump, sourceless: not (sourceless or (jump and caller == callee))
        )
        return rows.where(kept)

    def _function(self, binary: int, symbol: int, unnamed: int) -> Function:
        if symbol:
            symbols = self.places.image(binary).symbols
            symbol = symbols.outermost(symbol)
            return Function(binary, symbol, symbols.start(symbol), symbols.end(symbol))
        if unnamed:
            table = self._unnamed(binary)
            return Function(binary, 0, table.start(unnamed), table.end(unnamed))
        return Function(binary)


def _as_dict(pairs: Rows) -> dict[int, int]:
    summed = pairs.summed(1)
    return dict(zip(summed.column(0), summed.column(1), strict=True))

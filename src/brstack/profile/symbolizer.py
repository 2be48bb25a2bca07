"""Turns a profile's numbers into names, a whole column at a time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import cache
from typing import TypeVar, overload

from brstack.arch.instruction import InstructionDecoder
from brstack.model.binary import Binary
from brstack.model.branch import TYPE_BITS, BranchType, type_number
from brstack.profile.counts import SOURCE
from brstack.symbols.image import NO_SYMBOLS, Image
from brstack.symbols.images import Images
from brstack.symbols.spellings import signature, spellings
from brstack.symbols.table import SymbolTable, locate
from brstack.symbols.unwind import unnamed_functions
from brstack.util.rows import Rows, shift_table
from brstack.util.text import printable

_Value = TypeVar("_Value", bound=Hashable)

IN_SYMBOL = ("binary", "symbol", "symbol_offset")


def labels(rows: Rows, label: Callable[..., _Value]) -> list[_Value]:
    """A function of each row's words, which is called once for each different row."""
    different, numbers = rows.distinct()
    values = [label(*row) for row in different]
    return list(map(values.__getitem__, numbers.words))


class Phrases(Sequence[str]):
    """The text of a report's paths.

    Each row's words, joined only when asked for: all of them at once can take a gigabyte.
    """

    def __init__(self, rows: Rows, words: Sequence[str], separator: str) -> None:
        self._rows, self._words, self._separator = rows, words, separator

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[str]:
        words = map(self._words.__getitem__, self._rows.words)
        return map(self._separator.join, zip(*[words] * self._rows.width, strict=True))

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        numbers = range(len(self))[index]
        if isinstance(numbers, int):
            return self[numbers : numbers + 1][0]
        return list(Phrases(self._rows.take(Rows.of(numbers)), self._words, self._separator))


def hexadecimal(column: Rows) -> list[str]:
    return column.format(b"0x%x ").decode().split()


class Symbolizer:
    """Finds the symbols, source lines and branch types of a profile's places.

    A place is a row of a binary's number and a file offset. `binaries` may be replaced by a longer
    list. `machine` is the recorded processor, for code that lies in no ELF file.
    """

    def __init__(self, binaries: Sequence[Binary], images: Images, machine: str = "") -> None:
        self.binaries = binaries
        self._machine = machine
        self._images = images
        self.symbol_name = cache(self._symbol_name)
        self.signature = cache(self._signature)
        self.unnamed = cache(self._unnamed)
        self._type = cache(self._find_type)
        # Of the functions that have been named so far.
        self._namesakes: defaultdict[str, set[tuple[int, ...]]] = defaultdict(set)

    def image(self, binary: int) -> Image:
        return self._images[self.binaries[binary]]

    def dso(self, binary: int) -> str:
        return printable(self.image(binary).short_name)

    def decoder(self, binary: int) -> InstructionDecoder | None:
        return self.image(binary).decoder(self._machine)

    def locate(self, places: Rows) -> Rows:
        """Each place's `binary`, `symbol` (or 0), `symbol_offset` (or address), and `address`."""
        return locate(places, *self._tables(places))

    def functions(self, places: Rows) -> Rows:
        """The IN_SYMBOL columns of each place's whole function.

        The offset is 0 where there is a symbol. Elsewhere it is the address at which the function
        starts, or the place's own if the unwind tables do not say.
        """
        return locate(places, *self._tables(places), self.unnamed)[IN_SYMBOL]

    def _tables(self, places: Rows) -> tuple[list[SymbolTable], list[Rows]]:
        tables = [NO_SYMBOLS] * len(self.binaries)
        shifts = [shift_table([])] * len(self.binaries)
        for (binary,) in places.named("binary", "offset")["binary"].summing():
            tables[binary], shifts[binary] = self.image(binary).symbols, self.image(binary).shifts
        return tables, shifts

    def _unnamed(self, binary: int) -> SymbolTable:
        return unnamed_functions(self.image(binary).elf)

    def note_overloads(self, functions: Rows) -> None:
        """Takes the functions that will be named together, so that overloads get parameters."""
        for symbol in functions["binary", "symbol"].summing():
            self._namesakes[self.symbol_name(*symbol)].add(symbol)

    def function_names(self, functions: Rows) -> list[str]:
        """The symbol, or the address as perf shows it."""
        return labels(functions[IN_SYMBOL], self._distinct_name)

    def _distinct_name(self, binary: int, symbol: int, address: int) -> str:
        name = self.symbol_name(binary, symbol)
        if symbol and name and len(others := self._namesakes[name]) > 1:
            own = self.signature(binary, symbol)
            if any(self.signature(*other) != own for other in others):
                return own
        return name or f"{address:#018x}"

    def _signature(self, binary: int, symbol: int) -> str:
        return signature(self.image(binary).symbols, symbol).decode()

    def spellings(self, binary: int, symbol: int) -> set[str]:
        """Every name by which a user may ask for the symbol."""
        if not symbol:
            return set()
        return {name.decode() for name in spellings(self.image(binary).symbols, symbol)}

    def offset_names(self, located: Rows) -> list[str]:
        """`symbol+0x1f`, or the address, for rows with the IN_SYMBOL columns."""
        pairs = zip(self._names(located), hexadecimal(located["symbol_offset"]), strict=True)
        return [f"{name}+{at}" if name else at for name, at in pairs]

    def _names(self, rows: Rows) -> list[str]:
        return labels(rows["binary", "symbol"], self.part_name)

    def part_name(self, binary: int, symbol: int) -> str:
        """The symbol's name, with the suffix of a cold part, which demangling drops."""
        whole = symbol and self.image(binary).symbols.whole(symbol)
        name = self.symbol_name(binary, symbol)
        return name + ".cold" * (whole != symbol and name == self.symbol_name(binary, whole))

    def _symbol_name(self, binary: int, symbol: int) -> str:
        return self.image(binary).symbols.name(symbol).decode() if symbol else ""

    def source_line(self, binary: int, offset: int) -> str:
        found = self.image(binary).line(offset)
        return f"{found.file.rpartition('/')[2]}:{found.line}" if found else "??:0"

    def types(self, edges: Rows) -> Rows:
        """Each edge's `type`: the recorded one, or else that of the code at its source."""
        recorded = edges["detail"].bits(0, TYPE_BITS)
        untyped = edges[SOURCE].masked(recorded.equals(0))
        return Rows.join(recorded, untyped).map(self._type).named("type")

    def of_types(self, edges: Rows, wanted: Collection[BranchType]) -> Rows:
        return edges.where(self.types(edges).map(wanted.__contains__))

    def _find_type(self, flags: int, binary: int, offset: int) -> int:
        if flags or not binary:
            return type_number(flags)
        instruction = self.image(binary).instruction(offset, self._machine)
        return (instruction and instruction.type) or BranchType.UNKNOWN


def type_name(number: int) -> str:
    return BranchType(number).name if number < len(BranchType) else BranchType.UNKNOWN.name

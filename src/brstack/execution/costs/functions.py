"""Says which function an instruction is in, with or without symbols."""

from functools import cached_property
from typing import NamedTuple

from brstack.symbols.image import Image
from brstack.symbols.table import SymbolTable
from brstack.symbols.unwind import unnamed_functions


class Function(NamedTuple):
    """A function with its cold parts. All code of unknown extent is one, whose `start` is None.

    A `is_stub` one is the whole of a binary's PLT.
    """

    start: int | None
    symbol: int = 0
    is_stub: bool = False


class Functions:
    """The functions of one image, by offset."""

    def __init__(self, image: Image) -> None:
        self.image = image
        self._symbols = image.symbols
        self._named: dict[int, Function] = {}
        sections = image.elf.sections if image.elf else ()
        self._stubs = [
            range(each.offset, each.offset + each.size)
            for each in sections
            if each.name.startswith((".plt", ".iplt"))
        ]

    def at(self, offset: int) -> Function:
        for stubs in self._stubs:
            if offset in stubs:
                return Function(self._stubs[0].start, is_stub=True)
        if symbol := self._symbols.find(offset):
            if symbol not in self._named:
                whole = self._symbols.whole(symbol)
                self._named[symbol] = Function(self._symbols.start(whole), whole)
            return self._named[symbol]
        unnamed = self._unnamed.find(offset)
        return Function(self._unnamed.start(unnamed) if unnamed else None)

    def forwards(self, function: Function) -> bool:
        """Whether it only passes its caller on, so that the call is really of the next function."""
        name = self._symbols.mangled(function.symbol) if function.symbol else b""
        return function.is_stub or name.startswith(b"_dl_runtime_resolve")

    @cached_property
    def _unnamed(self) -> SymbolTable:
        return unnamed_functions(self.image.elf)

"""Source lines and inlined frames, from DWARF."""

import os
from collections.abc import Callable
from typing import NamedTuple

from brstack.model.errors import UnsupportedError, warn
from brstack.symbols.elf import Elf
from brstack.util.libraries import needs_library
from brstack.util.text import printable


class Frame(NamedTuple):
    """A function and a line of source. Inlined code has several, innermost first."""

    function: str
    file: str
    line: int


class LineTable:
    """Finds the source lines of one binary's addresses."""

    def __init__(self, elf: Elf, format_name: Callable[[bytes], bytes]) -> None:
        self._format_name = format_name
        self._base = elf.segments[0].address if elf.segments else 0
        self._cache = None
        if not os.path.isfile(elf.name):  # a vDSO
            return
        try:
            with needs_library("symbolic", "finding source lines"):
                from symbolic.debuginfo import Archive
                from symbolic.exceptions import SymbolicError
        except UnsupportedError as error:
            warn(str(error))
            return
        try:
            for image in Archive.open(os.fsencode(elf.name)).iter_objects():
                self._cache = image.make_symcache()
        except SymbolicError as error:
            reason = str(error).partition("\n")[0]
            warn(f"no source lines from {elf.name!r}: {reason}")

    @property
    def was_read(self) -> bool:
        """If not, a warning has said why."""
        return self._cache is not None

    def frames(self, address: int) -> list[Frame]:
        """The innermost comes first, and each later one is where the previous was inlined."""
        if self._cache is None or address < self._base:
            return []
        look_up: Callable[[int], list[_Location]] = self._cache.lookup
        return [
            Frame(
                self._format_name(place.symbol.encode()).decode(),
                printable(place.full_path),
                place.line,
            )
            for place in look_up(address - self._base)
            if place.full_path
        ]


class _Location(NamedTuple):
    symbol: str
    full_path: str | None
    line: int

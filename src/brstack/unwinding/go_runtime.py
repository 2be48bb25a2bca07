"""Finds the functions of Go's runtime for which Go's own unwind table is wrong."""

from collections.abc import Iterator
from contextlib import suppress

from brstack.symbols.elf import Elf
from brstack.symbols.go_symbols import GoFunctions, go_table

_ENTRIES = {b"goexit", b"mstart", b"rt0_go"}
# What these call runs on another stack than their callers'.
_SWITCHES = {b"systemstack", b"mcall", b"morestack", b"asmcgocall", b"cgocallback", b"sigtramp"}
_SWITCHES |= {b"nanotime1", b"walltime", b"clone"}
_PACKAGE = b"runtime."


def stack_ends(elf: Elf) -> Iterator[tuple[range, bool]]:
    """The addresses of each function that a stack ends at, and whether it is whole there."""
    with suppress(ValueError):
        functions = GoFunctions(elf, go_table(elf))
        rows = functions.rows([each._replace(offset=each.address) for each in elf.segments], 0)
        for start, size, record in zip(*map(rows.column, ("start", "size", "name")), strict=True):
            name = functions.name(record)
            if name.startswith(_PACKAGE):
                name = name.removeprefix(_PACKAGE)
                if name in _ENTRIES or name in _SWITCHES:
                    yield range(start, start + size), name in _ENTRIES

"""The images of one process's generated code."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from io import BytesIO
from operator import attrgetter
from typing import TYPE_CHECKING, BinaryIO

from brstack.model.binary import Binary
from brstack.model.embedded import EmbeddedFiles
from brstack.model.errors import FormatError, warn
from brstack.symbols.elf import open_regular
from brstack.symbols.generated import Function, layers, read_jitdump, read_perf_map, standing
from brstack.symbols.image import Image
from brstack.symbols.options import SymbolOptions
from brstack.symbols.table import GLOBAL, SYMBOL_COLUMNS, SymbolTable
from brstack.util.rows import Rows
from brstack.util.text import printable

if TYPE_CHECKING:
    from brstack.symbols.lines import Frame


class GeneratedCode:
    """One process's functions: those that the recording saved, or else that its runtime left."""

    def __init__(self, path: str, options: SymbolOptions, embedded: EmbeddedFiles) -> None:
        self._path, self._options, self._embedded = path, options, embedded

    @cached_property
    def layers(self) -> list[list[Function]]:
        """Each is in order of address. There is only one if times cannot tell functions apart."""
        path = self._path
        if saved := self._embedded.generated.get(path):
            loaded = read_jitdump(BytesIO(saved), f"the recording's copy of {path}")
        else:
            dump = self._embedded.jitdump_paths.get(path)
            loaded = self._read(path, read_perf_map)
            loaded += self._read(dump, read_jitdump) if dump else []
        timed = [each for each in loaded if each.time and each.size and each.name]
        if path in self._embedded.timed:
            first, *later = layers(sorted(timed, key=attrgetter("time")))
            return [
                standing([each for each in loaded if not each.time] + first),
                *map(sorted, later),
            ]
        functions = standing(loaded)
        if replaced := {each[:3] for each in timed} - {each[:3] for each in functions}:
            warn(
                f"{len(replaced):,} functions of {path} were replaced by others at the same "
                "addresses, and count as those: only samples that are timed by the runtime's "
                "clock keep them apart (`brstack record`, or `perf record -k mono`)"
            )
        return [functions]

    def _read(
        self, path: str, read: Callable[[BinaryIO, str], Iterable[Function]]
    ) -> list[Function]:
        for place in dict.fromkeys(((self._options.symfs or "") + path, path)):
            with suppress(OSError, FormatError), open_regular(place) as file:
                return list(read(file, place))
        return []


class JitImage(Image):
    """One layer of a process's generated code. The binary's version says which."""

    def __init__(self, binary: Binary, options: SymbolOptions, generated: GeneratedCode) -> None:
        super().__init__(binary, options)
        self._generated = generated

    @cached_property
    def _functions(self) -> list[Function]:
        return next(iter(self._generated.layers[self.binary.version :]), [])

    @cached_property
    def symbols(self) -> SymbolTable:
        functions = self._functions
        words = [
            word
            for number, each in enumerate(functions)
            for word in (each.start, each.size, number, GLOBAL)
        ]
        return SymbolTable(
            Rows.of(words, SYMBOL_COLUMNS), lambda number: self.format_name(functions[number].name)
        )

    def code(self, offset: int, size: int) -> bytes:
        function = self._function_at(offset)
        return function.code[offset - function.start :][:size] if function else b""

    def line(self, offset: int) -> "Frame | None":
        function = self._function_at(offset)
        if function is None or not function.lines:
            return None
        from brstack.symbols.lines import Frame

        index = bisect_right(function.lines, offset - function.start, key=attrgetter("offset"))
        if not index:
            return None
        _, line, discriminator, file = function.lines[index - 1]
        name = self.format_name(function.name).decode()
        return Frame(name, printable(os.fsdecode(file)), line, discriminator)

    def frames(self, offset: int) -> "list[Frame]":
        found = self.line(offset)
        return [found] if found else []

    def _function_at(self, offset: int) -> Function | None:
        index = bisect_right(self._functions, offset, key=attrgetter("start"))
        function = self._functions[index - 1] if index else None
        return function if function and offset - function.start < function.size else None

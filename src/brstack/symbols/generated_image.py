"""The image of one process's generated code."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from io import BytesIO
from operator import attrgetter
from typing import BinaryIO

from brstack.model.errors import FormatError, warn
from brstack.symbols.elf import open_regular
from brstack.symbols.generated import Function, read_jitdump, read_perf_map, standing
from brstack.symbols.image import Image
from brstack.symbols.table import GLOBAL, SYMBOL_COLUMNS, SymbolTable
from brstack.util.rows import Rows


class JitImage(Image):
    """Named from what the recording saved, or else from the files that the runtime left."""

    @cached_property
    def _functions(self) -> list[Function]:
        if saved := self.embedded.generated.get(self.path):
            loaded = list(read_jitdump(BytesIO(saved), f"the recording's copy of {self.path}"))
        else:
            dump = self.embedded.jitdump_paths.get(self.path)
            loaded = self._read(self.path, read_perf_map)
            loaded += self._read(dump, read_jitdump) if dump else []
        functions = standing(loaded)
        replaced = {each[:3] for each in loaded if each.time} - {each[:3] for each in functions}
        if replaced:
            warn(
                f"{len(replaced):,} functions of {self.path} were replaced by others at the same "
                "addresses, and count as those: `perf inject --jit` keeps them apart"
            )
        return functions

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
        index = bisect_right(self._functions, offset, key=attrgetter("start"))
        if not index:
            return b""
        function = self._functions[index - 1]
        return function.code[offset - function.start :][:size]

    def _read(
        self, path: str, read: Callable[[BinaryIO, str], Iterator[Function]]
    ) -> list[Function]:
        for place in dict.fromkeys(((self.options.symfs or "") + path, path)):
            with suppress(OSError, FormatError), open_regular(place) as file:
                return list(read(file, place))
        return []

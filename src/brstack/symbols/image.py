"""A program, library or other mapped thing: its symbols, code and source lines.

Each is loaded when it is first wanted. An *offset* in an image does not depend on where that was
loaded. It is the file offset in an ELF file, the distance from a reference symbol in the kernel,
and the address in other memory.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING

from brstack.arch.processors import decoder_for
from brstack.model.binary import UNKNOWN, Binary
from brstack.model.embedded import EmbeddedFiles
from brstack.symbols.demangle import format_name
from brstack.symbols.elf import Elf
from brstack.symbols.elf_symbols import offset_shift, read_symbols
from brstack.symbols.files import BuildFiles
from brstack.symbols.options import SymbolOptions
from brstack.symbols.table import GLOBAL, SYMBOL_COLUMNS, SymbolTable
from brstack.util.rows import ALL_BITS, Rows, shift_table

if TYPE_CHECKING:
    from brstack.arch.instruction import Instruction, InstructionDecoder
    from brstack.symbols.lines import Frame, LineTable

NO_SYMBOLS = SymbolTable(Rows(SYMBOL_COLUMNS), bytes)
_BLOCK = 1 << 14


class Image:
    """The code and names behind a mapping.

    This base class stands for memory with no file behind it.
    """

    def __init__(
        self, binary: Binary, options: SymbolOptions, embedded: EmbeddedFiles | None = None
    ) -> None:
        self.binary = binary
        self.embedded = embedded or EmbeddedFiles()
        self.options = options
        self.path = binary.path
        self.format_name = partial(format_name, options.demangle, options.parameters)

    @property
    def build_id(self) -> bytes:
        return self.binary.build_id

    @property
    def short_name(self) -> str:
        return os.path.basename(self.path)

    @cached_property
    def symbols(self) -> SymbolTable:
        return NO_SYMBOLS

    @property
    def elf(self) -> Elf | None:
        """The binary, if it is at hand."""
        return None

    @cached_property
    def shifts(self) -> Rows:
        """The shift table that turns offsets into the image's own addresses."""
        return shift_table([(0, ALL_BITS, self.binary.base)])

    def address_of(self, offset: int) -> int | None:
        """The ELF address, which is unknown without the binary or its debug file."""
        for start, size, shift in self.shifts:
            if (offset - start) & ALL_BITS < size:
                return (offset + shift) & ALL_BITS
        return None

    def code(self, offset: int, size: int) -> bytes:
        return b""

    def decoder(self, machine: str) -> InstructionDecoder | None:
        """The file's own processor decides, or else `machine`, the recorded one."""
        if self.elf is None:
            return decoder_for(machine)
        return self.elf.processor and decoder_for(self.elf.processor.machine)

    def instruction(self, offset: int, machine: str) -> Instruction | None:
        """Gives a type and kinds to a branch that was recorded without. Its target is unusable."""
        if decoder := self.decoder(machine):
            return _decode(decoder.decode, self.code(offset, decoder.longest_instruction))
        return None

    def why_no_code(self) -> str:
        """With the remedy, if there is one."""
        if self.binary.symbol:
            return "the recording has names but no addresses: print it with `-F brstack`"
        if self.binary == UNKNOWN:
            return "the recording has no mapping for it; perf's text needs --show-mmap-events"
        if self.elf:
            return f"that is beyond the end of {self.path}"
        if not self.binary.in_kernel and self.path.startswith(("/tmp/perf-", "//", "[")):
            return "no copy of that memory is at hand"
        flaw = "is another build" if os.path.isfile(self.path) else "is missing"
        option = "--vmlinux" if self.path.startswith("[kernel") else "--binary"
        return f"{self.path} {flaw}; give it with {option} or --symfs"

    def frames(self, offset: int) -> list[Frame]:
        return []

    def line(self, offset: int) -> Frame | None:
        """The innermost frame without its function, which is quicker to find."""
        return None

    @property
    def has_unread_lines(self) -> bool:
        """Whether it has debug information that could not be read. A warning has said why."""
        return False


@lru_cache(1 << 18)
def _decode(decode: Callable[[bytes, int], Instruction | None], code: bytes) -> Instruction | None:
    """Cached by the bytes, so that the many processes of one program decode it only once."""
    return decode(code, 0)


class ElfImage(Image):
    """A program, a library or the vDSO."""

    @cached_property
    def files(self) -> BuildFiles:
        # Whatever now stands at a deleted file's path is another build, unless its id says not.
        binary = self.binary
        unknowable = binary.deleted and not (self.build_id or binary.checksum)
        paths = [self.path] if self.path.startswith("/") and not unknowable else []
        contents, checks = self.embedded.file(self.build_id), (binary.checksum, binary.stamp)
        return BuildFiles(self.path, paths, self.build_id, self.options, contents, *checks)

    @property
    def elf(self) -> Elf | None:
        return self.files.binary

    @cached_property
    def symbols(self) -> SymbolTable:
        names, segments = self.files.symbols, self.files.segments
        if names is None:
            return NO_SYMBOLS
        return read_symbols(
            names, self.elf, lambda section: offset_shift(segments, section), self.format_name
        )

    @cached_property
    def shifts(self) -> Rows:
        # Code comes first, in case a damaged file's segments overlap.
        segments = sorted(self.files.segments, key=lambda segment: not segment.executable)
        return shift_table((s.offset, s.file_size, s.address - s.offset) for s in segments)

    def code(self, offset: int, size: int) -> bytes:
        if self.elf is None:
            return b""
        block, skip = divmod(offset, _BLOCK)
        if skip + size > _BLOCK:
            return self.elf.read(offset, size)
        return _read_block(self.elf, block)[skip : skip + size]

    @cached_property
    def _lines(self) -> LineTable | None:
        from brstack.symbols.lines import LineTable

        debug_info = self.files.debug_info
        return LineTable(debug_info, self.options, self.format_name) if debug_info else None

    def frames(self, offset: int) -> list[Frame]:
        address = self.address_of(offset)
        return self._lines.frames(address) if self._lines and address is not None else []

    def line(self, offset: int) -> Frame | None:
        address = self.address_of(offset)
        return self._lines.line(address) if self._lines and address is not None else None

    @property
    def has_unread_lines(self) -> bool:
        return self._lines is not None and not self._lines.was_read


@lru_cache(maxsize=2048)
def _read_block(elf: Elf, block: int) -> bytes:
    return elf.read(block * _BLOCK, _BLOCK)


class FunctionImage(Image):
    """A function that is known only by its name."""

    @cached_property
    def symbols(self) -> SymbolTable:
        if self.binary.symbol == UNKNOWN.path:
            return NO_SYMBOLS
        name = os.fsencode(self.binary.symbol)
        return SymbolTable(
            Rows.of((0, ALL_BITS, 0, GLOBAL), SYMBOL_COLUMNS), lambda _: self.format_name(name)
        )

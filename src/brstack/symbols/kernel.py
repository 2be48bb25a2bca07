"""The kernel and its modules, named from vmlinux, module files or kallsyms."""

import os
import re
from collections.abc import Callable
from functools import cached_property

from brstack.model.profile import Binary
from brstack.model.rows import ALL_BITS, Rows
from brstack.symbols.elf import Elf, Section, find_build_id
from brstack.symbols.elf_symbols import read_symbols, symbol_address
from brstack.symbols.files import BuildFiles, cache_folder, canonical_id
from brstack.symbols.image import NO_SYMBOLS, ElfImage, Image
from brstack.symbols.options import SymbolOptions
from brstack.symbols.table import GLOBAL, LOCAL, WEAK, SymbolTable

KERNEL = "[kernel.kallsyms]"

_KALLSYMS_LINE = rb"(?m)^([0-9a-f]{8,16}) ([TtWwDdBb]) ([^\s$]\S*)(?:[ \t]+(\[\S+\]))?"
_RANKS = {b"T": GLOBAL, b"D": GLOBAL, b"B": GLOBAL, b"W": WEAK}

# Each line's address, type and name, by module. The kernel's own are under an empty name.
_Kallsyms = dict[bytes, list[tuple[bytes, bytes, bytes]]]


class KernelImage(ElfImage):
    """Positions count from a reference symbol, so they hold wherever KASLR put the kernel.

    The binary's path is the mapping's: KERNEL, and then the name of that symbol.
    """

    def __init__(self, binary: Binary, options: SymbolOptions, release: str) -> None:
        super().__init__(binary, options)
        self.path = KERNEL
        self._reference = os.fsencode(binary.path.removeprefix(KERNEL))
        self._release = release

    @cached_property
    def files(self) -> BuildFiles:
        if self.options.vmlinux:
            given = self.options._replace(symfs=None)
            return BuildFiles(KERNEL, [self.options.vmlinux], self.build_id, given)
        release = self._release or os.uname().release
        paths = [
            f"/boot/vmlinux-{release}",
            f"/lib/modules/{release}/vmlinux",
            f"/lib/modules/{release}/build/vmlinux",
        ]
        return BuildFiles(KERNEL, paths if self.build_id else [], self.build_id, self.options)

    @cached_property
    def _elf_base(self) -> int | None:
        """The ELF address of position 0."""
        vmlinux = self.files.symbols
        if vmlinux is None:
            return None
        return symbol_address(vmlinux, self._reference) if self._reference else 0

    @cached_property
    def spans(self) -> Rows:
        base = self.binary.base if self._elf_base is None else self._elf_base
        return Rows.of((0, ALL_BITS, base), 3)

    def code(self, position: int, size: int) -> bytes:
        if self.elf is None or self._elf_base is None:
            return b""
        return self.elf.read_at((self._elf_base + position) & ALL_BITS, size)

    @cached_property
    def symbols(self) -> SymbolTable:
        if not self.options.kallsyms and self.files.symbols and self._elf_base is not None:
            shift = -self._elf_base
            return read_symbols(self.files.symbols, None, lambda _: shift, self.spell)
        lines = self.kallsyms.get(b"", [])
        bases = (int(address, 16) for address, _, name in lines if name == self._reference)
        base = next(bases, None) if self._reference else 0
        return NO_SYMBOLS if base is None else _table(self, lines, base)

    @cached_property
    def kallsyms(self) -> _Kallsyms:
        if self.options.kallsyms:
            text = self.read_text(self.options.kallsyms)
        else:
            text = self.read_text(f"{cache_folder(self.build_id)}/kallsyms")
            if not text and self._is_running():
                text = self.read_text("/proc/kallsyms")
        modules: _Kallsyms = {}
        lines = re.findall(_KALLSYMS_LINE, text.removeprefix(b"\xef\xbb\xbf"))
        for address, kind, name, module in lines:
            # Without the right to see addresses, a reader is shown zeros.
            if address.strip(b"0"):
                modules.setdefault(module, []).append((address, kind, name))
        return modules

    def _is_running(self) -> bool:
        if not self.build_id:
            return self._release == os.uname().release
        found = find_build_id(self.read_text("/sys/kernel/notes"))
        return found is not None and canonical_id(found[0]) == self.build_id


class ModuleImage(Image):
    """Positions count from the start of the module's code."""

    def __init__(
        self, binary: Binary, options: SymbolOptions, kernel: Callable[[], KernelImage | None]
    ) -> None:
        super().__init__(binary, options)
        self._kernel = kernel

    @property
    def short_name(self) -> str:
        name = os.path.basename(self.path).replace("-", "_")
        return name if name.startswith("[") else f"[{name.partition('.ko')[0]}]"

    @cached_property
    def _files(self) -> BuildFiles:
        paths = [self.path] if self.path.startswith("/") else []
        return BuildFiles(self.path, paths, self.build_id, self.options)

    @property
    def elf(self) -> Elf | None:
        return self._files.binary

    def code(self, position: int, size: int) -> bytes:
        text = self.elf.section(".text") if self.elf else None
        if self.elf is None or text is None or position >= text.size:
            return b""
        return self.elf.read(text.offset + position, min(size, text.size - position))

    @cached_property
    def symbols(self) -> SymbolTable:
        kernel = self._kernel()
        lines = kernel.kallsyms.get(os.fsencode(self.short_name)) if kernel else None
        code = [int(address, 16) for address, kind, _ in lines or () if kind in b"Tt"]
        if lines and code:
            return _table(self, lines, min(code))
        names = self._files.symbols
        return read_symbols(names, None, _text_only, self.spell) if names else NO_SYMBOLS


def _text_only(section: Section) -> int | None:
    return 0 if section.name == ".text" else None


def _table(image: Image, lines: list[tuple[bytes, bytes, bytes]], base: int) -> SymbolTable:
    words = [0] * (4 * len(lines))
    words[0::4] = [(int(address, 16) - base) & ALL_BITS for address, _, _ in lines]
    words[2::4] = range(len(lines))
    words[3::4] = [_RANKS.get(kind, LOCAL) for _, kind, _ in lines]
    return SymbolTable(Rows.of(words, 4), lambda number: image.spell(lines[number][2]))

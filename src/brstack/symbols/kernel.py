"""The kernel and its modules, named from vmlinux, module files or kallsyms."""

import os
import re
from collections.abc import Callable
from functools import cached_property

from brstack.model.binary import Binary
from brstack.model.embedded import EmbeddedFiles
from brstack.model.errors import warn
from brstack.symbols.elf import Elf, Section, find_build_id, read_regular
from brstack.symbols.elf_symbols import read_symbols, symbol_address
from brstack.symbols.files import BuildFiles, cache_folder, canonical_id
from brstack.symbols.image import NO_SYMBOLS, ElfImage, Image
from brstack.symbols.options import SymbolOptions
from brstack.symbols.scan import scan_kallsyms
from brstack.symbols.table import SymbolTable
from brstack.util.rows import ALL_BITS, Rows, shift_table

KERNEL = "[kernel.kallsyms]"

_LONGEST_NAME = 512


class KernelImage(ElfImage):
    """Offsets count from a reference symbol, so they hold wherever KASLR put the kernel.

    The binary's path is the mapping's: KERNEL, and then the name of that symbol.
    """

    def __init__(
        self, binary: Binary, options: SymbolOptions, release: str, embedded: EmbeddedFiles
    ) -> None:
        super().__init__(binary, options, embedded)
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
        """The ELF address of offset 0."""
        vmlinux = self.files.symbols
        if vmlinux is None:
            return None
        return symbol_address(vmlinux, self._reference) if self._reference else 0

    @cached_property
    def shifts(self) -> Rows:
        base = self.binary.base if self._elf_base is None else self._elf_base
        return shift_table([(0, ALL_BITS, base)])

    def code(self, offset: int, size: int) -> bytes:
        if code := self.embedded.code(self.build_id, self.binary.base + offset, size):
            return code
        if self.elf is None or self._elf_base is None:
            return b""
        return self.elf.read_at((self._elf_base + offset) & ALL_BITS, size)

    @cached_property
    def symbols(self) -> SymbolTable:
        if not self.options.kallsyms and self.files.symbols and self._elf_base is not None:
            shift = -self._elf_base
            return read_symbols(self.files.symbols, None, lambda _: shift, self.format_name)
        rows = scan_kallsyms(self.kallsyms, b"")
        if rows and not self._reference:
            return _table(self, self.kallsyms, rows, 0)
        line = re.search(rb" \w %b\s" % re.escape(self._reference), self.kallsyms)
        at = line.start() + 3 if line else 0
        for base, *_ in rows.where(rows["name"].equals(at)):
            return _table(self, self.kallsyms, rows, base)
        if self.options.kallsyms:
            warn(f"--kallsyms {self.options.kallsyms!r} gives no names: {self._why_useless(rows)}")
        return NO_SYMBOLS

    def _why_useless(self, rows: Rows) -> str:
        if rows:
            return f"it lacks {os.fsdecode(self._reference)}, from which the recording counts"
        if re.search(rb"(?m)^0+ \w ", self.kallsyms):
            return "its addresses are all 0; copy /proc/kallsyms as root"
        return "it has no lines of the form `ADDRESS TYPE NAME`"

    @cached_property
    def kallsyms(self) -> bytes:
        if self.options.kallsyms:
            return read_own(self.options.kallsyms).replace(b"\r", b"\n") + b"\n"
        cached = self.embedded.file(self.build_id)
        cached = cached or read_regular(f"{cache_folder(self.build_id)}/kallsyms")
        return cached or (read_own("/proc/kallsyms") if self._is_running() else b"")

    def _is_running(self) -> bool:
        if not self.build_id:
            return self._release == os.uname().release
        found = find_build_id(read_own("/sys/kernel/notes"))
        return found is not None and canonical_id(found[0]) == self.build_id


class ModuleImage(Image):
    """Offsets count from the start of the module's code."""

    def __init__(
        self, binary: Binary, options: SymbolOptions, kernel: Callable[[], KernelImage | None]
    ) -> None:
        super().__init__(binary, options)
        self._kernel = kernel
        # perf shows a module's path only where it recorded a build id.
        self.path = binary.path if binary.build_id else self.short_name

    @property
    def short_name(self) -> str:
        name = os.path.basename(self.binary.path).replace("-", "_")
        return name if name.startswith("[") else f"[{name.partition('.ko')[0]}]"

    @cached_property
    def _files(self) -> BuildFiles:
        path = self.binary.path
        return BuildFiles(path, [path] if path.startswith("/") else [], self.build_id, self.options)

    @property
    def elf(self) -> Elf | None:
        return self._files.binary

    def code(self, offset: int, size: int) -> bytes:
        text = self.elf.section(".text") if self.elf else None
        if self.elf is None or text is None or offset >= text.size:
            return b""
        return self.elf.read(text.offset + offset, min(size, text.size - offset))

    @cached_property
    def symbols(self) -> SymbolTable:
        kernel = self._kernel()
        text = kernel.kallsyms if kernel else b""
        rows = scan_kallsyms(text, os.fsencode(self.short_name))
        code = [address for address, _, name, _ in rows if text[name - 2] in b"Tt"]
        if code:
            return _table(self, text, rows, min(code))
        names = self._files.symbols
        return read_symbols(names, None, _text_only, self.format_name) if names else NO_SYMBOLS


def read_own(path: str) -> bytes:
    """A file that no recording named, which may be the kernel's. Empty if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _text_only(section: Section) -> int | None:
    return 0 if section.name == ".text" else None


def _table(image: Image, kallsyms: bytes, rows: Rows, base: int) -> SymbolTable:
    def format_name(at: int) -> bytes:
        return image.format_name(b"".join(kallsyms[at : at + _LONGEST_NAME].split(maxsplit=1)[:1]))

    starts = rows["start"].shifted(shift_table([(0, ALL_BITS, -base)]))
    return SymbolTable(Rows.join(starts, rows["size", "name", "rank"]), format_name)

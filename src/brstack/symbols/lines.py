"""Source lines and inlined frames, from DWARF. Only the units that are asked about are read."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from ctypes import addressof, byref, c_size_t, c_uint, c_uint8, c_uint64, c_void_p, cast
from functools import cache, cached_property
from typing import NamedTuple

from brstack.model.errors import FormatError, UnsupportedError, warn
from brstack.symbols import libdw
from brstack.symbols.die_ranges import DieRanges
from brstack.symbols.dwarf import Dwarf
from brstack.symbols.elf import SHF_EXECINSTR, Elf
from brstack.symbols.files import BuildFiles
from brstack.symbols.libdw import Attribute, Die
from brstack.symbols.options import SymbolOptions
from brstack.symbols.unit_tables import SCOPE, SPAN, UnitTables
from brstack.util.rows import Rows
from brstack.util.text import printable

_AT_NAME, _AT_COMP_DIR, _AT_DECL_LINE, _AT_CALL_FILE, _AT_CALL_LINE = 0x03, 0x1B, 0x3B, 0x58, 0x59
_AT_STMT_LIST, _AT_PRODUCER, _AT_LINKAGE_NAME, _AT_DWO_NAME = 0x10, 0x25, 0x6E, 0x76
_AT_MIPS_LINKAGE_NAME, _AT_GNU_DWO_NAME, _AT_GNU_DISCRIMINATOR = 0x2007, 0x2130, 0x2136
_AT_TYPE = 0x49
_TAG_INLINED_SUBROUTINE = 0x1D
# Lexical, catch and try blocks.
_BLOCK_TAGS = 0x0B, 0x25, 0x32
_UT_COMPILE, _UT_SKELETON = 1, 4
_FIRST_WITH_PACKAGES = 0, 191
_SHF_COMPRESSED, _COMPRESS_ZSTD, _FIRST_WITH_ZSTD = 0x800, 2, (0, 189)


class Frame(NamedTuple):
    """A function and a line of source. Inlined code has several, innermost first.

    `discriminator` tells apart the blocks of one line. The function is declared at `first_line`.
    What the debug information does not say is empty or 0.
    """

    function: str
    file: str
    line: int
    discriminator: int = 0
    first_line: int = 0


class SourceMap(NamedTuple):
    """The source of all the code of some functions, in the tables of symbols/unit_tables.py."""

    scopes: Rows
    spans: Rows
    statements: Rows
    # For each address that was asked about and is in a function: that function's scope.
    functions: dict[int, int]
    # For each function's scope: the compiler and its options, as its unit gives them.
    producers: dict[int, bytes]


class Row(NamedTuple):
    """The code from `start` up to `end`, which may be none, is of one place in the source."""

    start: int
    end: int
    file: str
    line: int
    column: int


class LineTable:
    """Finds the source lines of one binary's addresses. What cannot be read costs one warning."""

    def __init__(
        self, elf: Elf, options: SymbolOptions, format_name: Callable[[bytes], bytes]
    ) -> None:
        self._reader: _Reader | None = None
        if not os.path.isfile(elf.name):  # a vDSO
            return
        try:
            self._reader = _Reader(elf, options, format_name)
        except UnsupportedError as error:
            warn(str(error))
        except (OSError, FormatError) as error:
            warn(f"no source lines from {elf.name!r}: {error}")

    @property
    def was_read(self) -> bool:
        """If not, a warning has said why."""
        return self._reader is not None

    def line(self, address: int) -> Frame | None:
        """The innermost frame without its function, which takes far less reading."""
        unit = self._reader and self._reader.unit_at(address)
        return unit.line(address) if unit else None

    def rows(self) -> Iterator[Row]:
        """All the code that has a line, unit by unit."""
        for unit in self._reader.units if self._reader else ():
            yield from unit.rows()

    def is_gcc_function_with_result(self, address: int) -> bool:
        unit = self._reader and self._reader.unit_at(address)
        return bool(unit and unit.is_gcc_function_with_result(address))

    def frames(self, address: int) -> list[Frame]:
        """The innermost comes first, and each later one is where the previous was inlined."""
        unit = self._reader and self._reader.unit_at(address)
        return unit.frames(address) if unit else []

    def source_map(self, addresses: Iterable[int], with_lines: bool) -> SourceMap:
        """Of the functions that hold these addresses. Its strings last as long as this table."""
        if self._reader is None:
            return SourceMap(Rows(SCOPE), Rows(SPAN), Rows(SPAN), {}, {})
        by_unit: dict[_Unit, list[int]] = {}
        for address in addresses:
            if unit := self._reader.unit_at(address):
                by_unit.setdefault(unit, []).append(address)
        tables, functions, producers = UnitTables(self._reader.lowest_code), {}, {}
        for unit, inside in by_unit.items():
            producer, found = unit.add_to(tables, inside, with_lines)
            functions.update(found)
            producers.update(dict.fromkeys(found.values(), producer))
        if tables.is_damaged:
            self._reader.complain()
        return SourceMap(tables.scopes(), tables.spans(), tables.statements(), functions, producers)


class _Reader:
    """One file's compilation units, and what they share."""

    def __init__(
        self, elf: Elf, options: SymbolOptions, format_name: Callable[[bytes], bytes]
    ) -> None:
        self.path, self.format_name = elf.name, format_name
        self.libdw = libdw.library()
        if libdw.version() < _FIRST_WITH_ZSTD and _has_zstd(elf):
            raise FormatError("its DWARF is compressed with zstd, which needs elfutils 0.189")
        self.dwarf = Dwarf(elf)
        self._has_complained = False
        self._attribute, self._number = Attribute(), c_uint64()
        # Linkers move the code that they discard to address 0 or 1.
        starts = (section.address for section in elf.sections if section.flags & SHF_EXECINSTR)
        self.lowest_code = min(starts, default=0)
        self._shared = self._open_shared(elf, options)
        self.units = list(self._find_units())
        self._ranges = self.ranges([unit.die for unit in self.units])

    def unit_at(self, address: int) -> "_Unit | None":
        number = self._ranges.find(address)
        return None if number is None else self.units[number]

    def ranges(self, dies: list[Die]) -> "_Ranges":
        found = DieRanges(cast(self.libdw.dwarf_ranges, c_void_p).value or 0, self.lowest_code)
        for number, die in enumerate(dies):
            if not found.add(addressof(die), number):
                self.complain()
        return _Ranges(found)

    def text(self, die: Die, *names: int) -> bytes:
        """The first of these attributes that the entry, or its declaration, has."""
        for name in names:
            if self.libdw.dwarf_attr_integrate(die, name, self._attribute):
                text: bytes | None = self.libdw.dwarf_formstring(self._attribute)
                if text is None:
                    self.complain()
                return text or b""
        return b""

    def own_text(self, die: Die, name: int) -> bytes:
        """Looks nowhere else, since for a skeleton unit that would open its split file."""
        found = self.libdw.dwarf_attr(die, name, self._attribute)
        return (found and self.libdw.dwarf_formstring(found)) or b""

    def number(self, die: Die, name: int) -> int:
        found = self.libdw.dwarf_attr_integrate(die, name, self._attribute)
        is_read = found and not self.libdw.dwarf_formudata(found, byref(self._number))
        return self._number.value if is_read else 0

    def complain(self, reason: str = "") -> None:
        if not self._has_complained:
            self._has_complained = True
            reason = reason or f"its DWARF is damaged ({libdw.last_error()})"
            warn(f"some source lines or inlined functions of {self.path!r} are missing: {reason}")

    def _open_shared(self, elf: Elf, options: SymbolOptions) -> Dwarf | None:
        """dwz moves what several binaries have in common to a file that each links to."""
        link = elf.section(".gnu_debugaltlink")
        if link is None:
            return None
        name, _, build_id = elf.contents(link).partition(b"\0")
        path = os.fsdecode(name)
        if not path.startswith("/"):
            beside = os.path.realpath(os.path.join(os.path.realpath(elf.name), "..", path))
            options = options._replace(binaries=(*options.binaries, beside))
        found = BuildFiles(path, [path], build_id, options).debug_info if build_id else None
        try:
            shared = Dwarf(found) if found else None
        except (OSError, FormatError):
            shared = None
        if shared:
            self.libdw.dwarf_setalt(self.dwarf.handle, shared.handle)
        else:
            self.complain(f"give the file that it shares DWARF with, {path!r}, with --binary")
        return shared

    def _find_units(self) -> Iterator["_Unit"]:
        handle, kind = c_void_p(), c_uint8()
        while True:
            die = Die()
            status = self.libdw.dwarf_get_units(
                self.dwarf.handle, handle, byref(handle), None, byref(kind), die, None
            )
            if status:
                break
            if kind.value in (_UT_COMPILE, _UT_SKELETON):
                yield _Unit(self, handle.value, die, kind.value == _UT_SKELETON)
            elif not die[0]:  # of a version or kind that libdw does not know
                status = -1
                break
        if status < 0 or not handle:
            self.complain()


class _Ranges:
    """Finds which of some entries holds an address."""

    def __init__(self, found: DieRanges) -> None:
        words = found.disjoint().words
        self._starts, self._ends, self._numbers = words[0::3], words[1::3], words[2::3]

    def find(self, address: int) -> int | None:
        at = bisect_right(self._starts, address) - 1
        return self._numbers[at] if at >= 0 and address < self._ends[at] else None


class _Scope:
    """A function, or one inlined call, with the calls that were inlined directly into it."""

    def __init__(self, reader: _Reader, die: Die) -> None:
        self._reader, self.die = reader, die

    @cached_property
    def function(self) -> tuple[str, int]:
        """Its name, and the line that declares it."""
        reader = self._reader
        name = reader.text(self.die, _AT_LINKAGE_NAME, _AT_MIPS_LINKAGE_NAME, _AT_NAME)
        return reader.format_name(name).decode(), reader.number(self.die, _AT_DECL_LINE)

    @cached_property
    def call(self) -> list[int]:
        """The file's number, the line and the discriminator of the call."""
        names = _AT_CALL_FILE, _AT_CALL_LINE, _AT_GNU_DISCRIMINATOR
        return [self._reader.number(self.die, name) for name in names]

    def inner(self, address: int) -> "_Scope | None":
        scopes, ranges = self._inner
        number = ranges.find(address)
        return None if number is None else scopes[number]

    @cached_property
    def _inner(self) -> tuple[list["_Scope"], _Ranges]:
        dies = self._inner_dies()
        return [_Scope(self._reader, die) for die in dies], self._reader.ranges(dies)

    def _inner_dies(self) -> list[Die]:
        library, calls, blocks = self._reader.libdw, [], [self.die]
        # Damaged links between siblings could lead to one block by very many ways.
        seen = set()
        while blocks:
            die = Die()
            status = library.dwarf_child(blocks.pop(), die)
            while not status and die[0] not in seen:
                seen.add(die[0])
                tag = library.dwarf_tag(die)
                if tag == _TAG_INLINED_SUBROUTINE:
                    calls.append(Die.from_buffer_copy(die))
                elif tag in _BLOCK_TAGS:
                    blocks.append(Die.from_buffer_copy(die))
                status = library.dwarf_siblingof(die, die)
            if status < 0:
                self._reader.complain()
        return calls


class _UnitScope(_Scope):
    """A whole unit, whose inner scopes are its functions."""

    def _inner_dies(self) -> list[Die]:
        dies = []

        def keep(die: int, _: None) -> int:
            dies.append(Die.from_buffer_copy(Die.from_address(die)))
            return 0

        if self._reader.libdw.dwarf_getfuncs(self.die, libdw.Visitor(keep), None, 0):
            self._reader.complain()
        return dies


class _Unit:
    """One compilation unit. A skeleton has the line table, and its split file has the functions."""

    def __init__(self, reader: _Reader, handle: int | None, die: Die, is_skeleton: bool) -> None:
        self._reader, self._handle, self.die, self._is_skeleton = reader, handle, die, is_skeleton

    def line(self, address: int) -> Frame | None:
        library = self._reader.libdw
        row = self._files and library.dwarf_getsrc_die(self.die, address)
        if not row:
            return None
        line, discriminator = c_uint(), c_uint()
        library.dwarf_lineno(row, byref(line))
        library.dwarf_linediscriminator(row, byref(discriminator))
        file = _path(self._folder, library.dwarf_linesrc(row, None, None))
        return Frame("", file, line.value, discriminator.value)

    def frames(self, address: int) -> list[Frame]:
        innermost = self.line(address)
        if innermost is None:
            return []
        scopes, scope = [], self._functions
        while scope := scope and scope.inner(address):
            scopes.append(scope)
        frames, (_, file, line, discriminator, _) = [], innermost
        for scope in reversed(scopes):
            name, first_line = scope.function
            frames.append(Frame(name, file, line, discriminator, first_line))
            number, line, discriminator = scope.call
            source = self._reader.libdw.dwarf_filesrc(self._files, number, None, None)
            file = _path(self._folder, source)
        return frames or [innermost]

    def add_to(
        self, tables: UnitTables, addresses: list[int], with_lines: bool
    ) -> tuple[bytes, dict[int, int]]:
        """Adds the functions at some addresses. Gives the producer, and each address's scope."""
        if not self._functions:
            return b"", {}
        # Reading a function's file would have libdw read the lines, so they are prepared first.
        has_lines = with_lines and bool(self._files)
        found = {at: scope for at in addresses if (scope := self._functions.inner(at))}
        numbers = {s: tables.add_function(addressof(s.die)) for s in dict.fromkeys(found.values())}
        rows, count = c_void_p(), c_size_t()
        if has_lines:
            self._reader.libdw.dwarf_getsrclines(self.die, byref(rows), byref(count))
        tables.add_lines(rows.value or 0, count.value)
        producer = self._reader.own_text(self._functions.die, _AT_PRODUCER)
        return producer, {address: numbers[scope] for address, scope in found.items()}

    def rows(self) -> Iterator[Row]:
        library, table, count = self._reader.libdw, c_void_p(), c_size_t()
        if not self._files or library.dwarf_getsrclines(self.die, byref(table), byref(count)):
            return
        address, line, column, is_end = c_uint64(), c_uint(), c_uint(), c_uint8()
        row = None
        for index in range(count.value):
            start, following = address.value, library.dwarf_onesrcline(table, index)
            library.dwarf_lineaddr(following, byref(address))
            # Other units may describe the same copy of an inline function, or a discarded one.
            if row and start <= address.value and self._reader.unit_at(start) is self:
                library.dwarf_lineno(row, byref(line))
                library.dwarf_linecol(row, byref(column))
                file = _path(self._folder, library.dwarf_linesrc(row, None, None))
                yield Row(start, address.value, file, line.value, column.value)
            library.dwarf_lineendsequence(following, byref(is_end))
            row = None if is_end.value else following

    def is_gcc_function_with_result(self, address: int) -> bool:
        reader, unit = self._reader, self._functions
        if not unit or not (function := unit.inner(address)):
            return False
        has_result = reader.libdw.dwarf_attr_integrate(function.die, _AT_TYPE, Attribute())
        return bool(has_result) and reader.own_text(unit.die, _AT_PRODUCER).startswith(b"GNU ")

    @cached_property
    def _folder(self) -> bytes:
        return self._reader.own_text(self.die, _AT_COMP_DIR)

    @cached_property
    def _files(self) -> int | None:
        """None if the line table cannot be read."""
        library, table, count = self._reader.libdw, c_void_p(), c_size_t()
        has_table = library.dwarf_attr(self.die, _AT_STMT_LIST, Attribute())
        if has_table and self._reader.lowest_code:
            self._reader.dwarf.move_discarded_lines(self._reader.number(self.die, _AT_STMT_LIST))
        for read in library.dwarf_getsrclines, library.dwarf_getsrcfiles:
            if read(self.die, byref(table), byref(count)):
                self._reader.complain()
                return None
        return table.value

    @cached_property
    def _functions(self) -> _Scope | None:
        die = self._split_die() if self._is_skeleton else self.die
        return None if die is None else _UnitScope(self._reader, die)

    def _split_die(self) -> Die | None:
        reader, die = self._reader, Die()
        own = reader.own_text(self.die, _AT_DWO_NAME) or reader.own_text(self.die, _AT_GNU_DWO_NAME)
        binary, name = os.path.realpath(reader.path), os.fsdecode(own)
        folder, package = os.path.dirname(binary), binary + ".dwp"
        built = os.path.join(folder, os.fsdecode(self._folder), name)
        # libdw opens these itself, and would wait for ever at a FIFO.
        if all(map(_is_harmless, (package, os.path.join(folder, name), built))):
            reader.libdw.dwarf_cu_info(self._handle, None, None, None, die, None, None, None)
        if die[0]:
            return die
        if os.path.isfile(package) and libdw.version() < _FIRST_WITH_PACKAGES:
            reader.complain(f"reading {package!r} needs elfutils 0.191, which brstack's wheel has")
        else:
            reader.complain(f"its split DWARF is in neither {built!r} nor {package!r}")
        return None


@cache
def _path(folder: bytes, file: bytes | None) -> str:
    if not file:
        return "??"
    # libdw has put the unit's folder before the files that lie in it, and that may be relative.
    whole = file if file.startswith(folder + b"/") else os.path.join(folder, file)
    return printable(os.fsdecode(whole))


def _is_harmless(path: str) -> bool:
    try:
        Elf.open(path).close()
    except (OSError, FormatError) as error:
        return isinstance(error, OSError)
    return True


def _has_zstd(elf: Elf) -> bool:
    compressed = (section for section in elf.sections if section.flags & _SHF_COMPRESSED)
    return any((_COMPRESS_ZSTD,) in elf.rows("I", section.offset, 1) for section in compressed)

# cython: boundscheck=False
"""Reads a compilation unit's lines and inlined calls in bulk, for a compiler's profile."""

import ctypes

import cython
from cython.cimports.brstack.symbols.libdw_calls import (
    FileOf,
    Finder,
    Getter,
    Indexer,
    TagOf,
    TextOf,
)
from cython.cimports.brstack.symbols.next_range import NextRange
from cython.cimports.brstack.util.arrays import append
from cython.cimports.brstack.util.bits import bytearray_words
from cython.cimports.brstack.util.few_words import FewWords
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import strcmp

from brstack.symbols import libdw
from brstack.util.rows import Rows

# A scope is a function's code, or one inlined call in it. They are numbered from 1, each after its
# `parent`, which is 0 for a function. `name` and `file` are the addresses of libdw's strings.
SCOPE = ("parent", "name", "file", "first_line", "call_line", "call_discriminator")
# A span is the code from `start` up to `end`, which all has one line and one innermost scope.
SPAN = ("start", "end", "scope", "line", "discriminator")

_AT_NAME = cython.declare(cython.uint, 0x03)
_AT_DECL_FILE = cython.declare(cython.uint, 0x3A)
_AT_DECL_LINE = cython.declare(cython.uint, 0x3B)
_AT_CALL_LINE = cython.declare(cython.uint, 0x59)
_AT_LINKAGE_NAME = cython.declare(cython.uint, 0x6E)
_AT_MIPS_LINKAGE_NAME = cython.declare(cython.uint, 0x2007)
_AT_GNU_DISCRIMINATOR = cython.declare(cython.uint, 0x2136)
_TAG_INLINED_SUBROUTINE = cython.declare(cython.int, 0x1D)
_TAG_LEXICAL_BLOCK = cython.declare(cython.int, 0x0B)
_DEEPEST = cython.declare(cython.int, 400)


@cython.final
@cython.cclass
class UnitTables:
    """Takes the functions of one unit after another, and gives their scopes and spans.

    Entries and line tables are passed by their addresses. Code below `lowest` was discarded.
    """

    is_damaged = cython.declare(cython.bint, visibility="readonly")
    _child: Getter
    _sibling: Getter
    _unsigned: Getter
    _row_address: Getter
    _row_line: Getter
    _row_discriminator: Getter
    _row_ends: Getter
    _row_begins: Getter
    _row_file: FileOf
    _row: Indexer
    _own: Finder
    _inherited: Finder
    _string: TextOf
    _tag: TagOf
    _next_range: NextRange
    _lowest: uint64_t
    # The place of the last entry that was read. Damaged links could lead back to it.
    _last: uint64_t
    _scope_count: uint64_t
    _files: dict[tuple[int, int], int]
    _scopes: bytearray
    _ranges: bytearray
    _spans: bytearray
    _statements: bytearray

    def __init__(self, lowest: uint64_t) -> None:
        self._child = cython.cast(Getter, _function("child"))
        self._sibling = cython.cast(Getter, _function("siblingof"))
        self._unsigned = cython.cast(Getter, _function("formudata"))
        self._row_address = cython.cast(Getter, _function("lineaddr"))
        self._row_line = cython.cast(Getter, _function("lineno"))
        self._row_discriminator = cython.cast(Getter, _function("linediscriminator"))
        self._row_ends = cython.cast(Getter, _function("lineendsequence"))
        self._row_begins = cython.cast(Getter, _function("linebeginstatement"))
        self._row_file = cython.cast(FileOf, _function("linesrc"))
        self._row = cython.cast(Indexer, _function("onesrcline"))
        self._own = cython.cast(Finder, _function("attr"))
        self._inherited = cython.cast(Finder, _function("attr_integrate"))
        self._string = cython.cast(TextOf, _function("formstring"))
        self._tag = cython.cast(TagOf, _function("tag"))
        self._next_range = cython.cast(NextRange, _function("ranges"))
        self._lowest, self._files = lowest, {}
        self._scopes, self._ranges = bytearray(), bytearray()
        self._spans, self._statements = bytearray(), bytearray()

    def scopes(self) -> Rows:
        return Rows(SCOPE, bytes(self._scopes))

    def spans(self) -> Rows:
        return Rows(SPAN, bytes(self._spans))

    def statements(self) -> Rows:
        """Spans of one byte, where statements begin. GCC leaves those marks in their blocks."""
        return Rows(SPAN, bytes(self._statements))

    def add_function(self, die: cython.size_t) -> int:
        """Returns its scope's number."""
        self._last = 0
        scope: uint64_t = self._add_scope(die, 0)
        self._add_inner(die, scope, 0)
        return scope

    def add_lines(self, table: cython.size_t, count: cython.size_t) -> None:
        """Ends a unit: lays the rows of its line table over the functions that were added."""
        ranges = Rows(("start", "end", "scope"), self._ranges).sorted("start")
        self._ranges = bytearray()
        cells: cython.pointer[uint64_t] = bytearray_words(ranges.data)
        total: cython.Py_ssize_t = 3 * len(ranges)
        # Ranges nest, so those that have begun form a stack, which takes over the table's start.
        waiting: cython.Py_ssize_t = 0
        top: cython.Py_ssize_t = -3
        span = cython.declare(FewWords)
        at: uint64_t = 0
        end: uint64_t = 0
        value: cython.uint = 0
        ends: cython.uchar = 0
        begins: cython.uchar = 0
        index: cython.size_t
        for index in range(1, count):
            row: cython.size_t = self._row(table, index - 1)
            self._row_ends(row, cython.address(ends))
            self._row_begins(row, cython.address(begins))
            self._row_address(row, cython.address(at))
            self._row_address(self._row(table, index), cython.address(end))
            while (at < end or begins) and not ends:
                while waiting < total and cells[waiting] <= at:
                    top += 3
                    cells[top + 1], cells[top + 2] = cells[waiting + 1], cells[waiting + 2]
                    waiting += 3
                while top >= 0 and cells[top + 1] <= at:
                    top -= 3
                stop: uint64_t = min(end, cells[waiting]) if waiting < total else end
                if top >= 0:
                    stop = min(stop, cells[top + 1])
                    span[0], span[1], span[2] = at, stop, cells[top + 2]
                    self._row_line(row, cython.address(value))
                    span[3] = value
                    self._row_discriminator(row, cython.address(value))
                    span[4] = value
                    if at < stop:
                        append(self._spans, span, 40)
                    if begins:
                        span[1], span[2] = at + 1, self._owner(span[2], row, span[3])
                        append(self._statements, span, 40 if span[2] else 0)
                at, begins = stop, 0

    @cython.cfunc
    def _owner(self, scope: uint64_t, row: cython.size_t, line: uint64_t) -> uint64_t:
        """Whose statement this is, or 0. It may lie on an instruction of a call inlined in that."""
        file = cython.cast(cython.p_char, self._row_file(row, 0, 0))
        owner: uint64_t = 0
        nearest: uint64_t = 0
        while scope and file != cython.NULL:
            cells: cython.pointer[uint64_t] = bytearray_words(self._scopes) + 6 * (scope - 1)
            own = cython.cast(cython.p_char, cells[2])
            if nearest < cells[3] <= line and own != cython.NULL and not strcmp(own, file):
                owner, nearest = scope, cells[3]
            scope = cells[0]
        return owner

    @cython.cfunc
    def _add_inner(self, outer: cython.size_t, scope: uint64_t, depth: cython.int) -> cython.int:
        entry = cython.declare(FewWords)
        die: cython.size_t = cython.cast(cython.size_t, cython.address(entry[0]))
        status: cython.int = self._child(outer, entry)
        while not status and entry[0] > self._last and depth < _DEEPEST:
            self._last = entry[0]
            tag: cython.int = self._tag(die)
            if tag == _TAG_INLINED_SUBROUTINE:
                self._add_inner(die, self._add_scope(die, scope), depth + 1)
            elif tag == _TAG_LEXICAL_BLOCK:
                self._add_inner(die, scope, depth + 1)
            status = self._sibling(die, entry)
        self.is_damaged |= status <= 0
        return 0

    @cython.cfunc
    def _add_scope(self, die: cython.size_t, parent: uint64_t) -> uint64_t:
        row = cython.declare(FewWords)
        row[0] = parent
        row[1] = (
            self._text(die, _AT_LINKAGE_NAME)
            or self._text(die, _AT_MIPS_LINKAGE_NAME)
            or self._text(die, _AT_NAME)
        )
        row[2] = self._file(die)
        row[3] = self._number(self._inherited, die, _AT_DECL_LINE)
        row[4] = self._number(self._own, die, _AT_CALL_LINE)
        row[5] = self._number(self._own, die, _AT_GNU_DISCRIMINATOR)
        append(self._scopes, row, 48)
        self._scope_count += 1
        row[2] = self._scope_count
        base: uint64_t = 0
        at: cython.Py_ssize_t = 0
        while True:
            at = self._next_range(die, at, cython.address(base), row, cython.address(row[1]))
            if at <= 0:
                self.is_damaged |= at < 0
                return self._scope_count
            if self._lowest <= row[0] < row[1]:
                append(self._ranges, row, 24)

    @cython.cfunc
    def _file(self, die: cython.size_t) -> cython.size_t:
        """libdw's own `dwarf_decl_file` aborts on split DWARF."""
        attribute = cython.declare(FewWords)
        number: uint64_t = 0
        if self._unsigned(self._inherited(die, _AT_DECL_FILE, attribute), cython.address(number)):
            return 0
        # An attribute's last word is its unit.
        key = attribute[2], number
        if key not in self._files:
            self._files[key] = _file_name(*key)
        return self._files[key]

    @cython.cfunc
    def _text(self, die: cython.size_t, name: cython.uint) -> cython.size_t:
        attribute = cython.declare(FewWords)
        return self._string(self._inherited(die, name, attribute))

    @cython.cfunc
    def _number(self, find: Finder, die: cython.size_t, name: cython.uint) -> uint64_t:
        attribute = cython.declare(FewWords)
        number: uint64_t = 0
        self._unsigned(find(die, name, attribute), cython.address(number))
        return number


def _file_name(unit: int, number: int) -> int:
    library, die, files = libdw.library(), libdw.Die(), ctypes.c_void_p()
    library.dwarf_cu_die(unit, die, None, None, None, None, None, None)
    library.dwarf_getsrcfiles(die, ctypes.byref(files), None)
    # Not as bytes, which would be a copy.
    find = ctypes.CFUNCTYPE(*[ctypes.c_size_t] * 5)(_function("filesrc"))
    return int(find(files.value or 0, number, 0, 0))


@cython.cfunc
def _function(name: str) -> cython.size_t:
    return libdw.address_of(f"dwarf_{name}")

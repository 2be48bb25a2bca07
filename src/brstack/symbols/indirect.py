"""Finds the code that indirect functions, such as glibc's `memcpy`, stand for.

The symbol of such a function marks only its resolver, which returns one of several
implementations when the program is loaded. Those are the functions whose addresses it takes.
"""

import re
import struct
from collections.abc import Iterator
from itertools import islice

from brstack.arch.processors import EM_AARCH64, EM_X86_64
from brstack.symbols.elf import ET_EXEC, Elf
from brstack.symbols.table import SYMBOL_COLUMNS, SymbolTable
from brstack.symbols.unwind import unnamed_functions
from brstack.util.rows import Rows

_LONGEST_RESOLVER, _MOST_RESOLVERS = 1 << 12, 1 << 14
# `lea REGISTER, [rip + N]` and `mov REGISTER, N`. A false match is unlikely to give a function.
_RELATIVE = rb"(?s)(?=[\x48\x4c]\x8d[\x05\x0d\x15\x1d\x25\x2d\x35\x3d](.{4}))"
_ABSOLUTE = rb"(?s)(?=(?:[\xb8-\xbf]|\xc7[\xc0-\xc7])(.{4}))"


def implementations(elf: Elf, resolvers: Rows) -> Iterator[tuple[int, int]]:
    """Offsets at which one may start, each with the name of its indirect function."""
    taken = {EM_X86_64: _taken_on_x86, EM_AARCH64: _taken_on_arm}.get(elf.machine)
    if taken is None:
        return
    code = [segment for segment in elf.segments if segment.executable]
    for start, size, name, _ in islice(resolvers, _MOST_RESOLVERS):
        for segment in code:
            shift = segment.address - segment.offset
            if 0 <= start - segment.offset < segment.file_size:
                body = elf.read(start, min(size, _LONGEST_RESOLVER))
                for address in set(taken(body, start + shift, elf.kind == ET_EXEC)):
                    if 0 <= address - segment.address < segment.file_size:
                        yield address - shift, name


def implementation_symbols(elf: Elf, resolvers: Rows, known: SymbolTable) -> Rows:
    """Names those of a stripped binary's implementations that its unwind tables confirm."""
    functions, words = unnamed_functions(elf), list[int]()
    for offset, name in implementations(elf, resolvers):
        function = functions.find(offset)
        if function and functions.start(function) == offset and not known.find(offset):
            words += offset, functions.end(function) - offset, name, 0
    return Rows.of(words, SYMBOL_COLUMNS)


def _taken_on_x86(code: bytes, address: int, is_fixed: bool) -> Iterator[int]:
    for found in re.finditer(_RELATIVE, code):
        yield address + found.end(1) + int.from_bytes(found[1], "little", signed=True)
    for number in re.findall(_ABSOLUTE, code) if is_fixed else ():
        yield int.from_bytes(number, "little")


def _taken_on_arm(code: bytes, address: int, is_fixed: bool) -> Iterator[int]:
    """`adr`, or `adrp` and a later `add`."""
    pages = {}
    for number, (word,) in enumerate(struct.iter_unpack("<I", code[: len(code) & ~3])):
        here = address + 4 * number
        distance = ((word >> 3 & 0x1FFFFC | word >> 29 & 3) ^ 1 << 20) - (1 << 20)
        if word & 0x9F000000 == 0x10000000:
            yield here + distance
        elif word & 0x9F000000 == 0x90000000:
            pages[word & 31] = (here >> 12) + distance << 12
        elif word & 0xFFC00000 == 0x91000000 and word >> 5 & 31 in pages:
            yield pages[word >> 5 & 31] + (word >> 10 & 0xFFF)

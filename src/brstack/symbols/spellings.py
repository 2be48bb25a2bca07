"""The names that a user may give for a function, which often has several symbols."""

import re

from brstack.symbols.demangle import demangle, printable_bytes
from brstack.symbols.table import SymbolTable

# What a compiler adds to its copies and parts of a function, as in `f.isra.0` and `f.cold`.
_COPY = re.compile(rb"(?:\.(?:[a-z_]+\.\d+|\d+|cold|localalias|abi0))+$")
_LONGEST_ENDING = 256


def spellings(symbols: SymbolTable, index: int) -> set[bytes]:
    """Each of its aliases: mangled, demangled, with parameters, and without a version.

    A cold part also goes by its function's names, and so does each implementation of an indirect
    function. A PLT stub does not.
    """
    found = set()
    whole = symbols.whole(index)
    for name in {*symbols.aliases(index), *symbols.aliases(whole), *symbols.indirect_names(whole)}:
        found.add(name)
        if not name.endswith(b"@plt"):
            plain = name.partition(b"@")[0]
            found |= {plain, demangle(plain), demangle(plain, True)}
            if copy := _COPY.search(plain, max(len(plain) - _LONGEST_ENDING, 1)):
                found.add(plain[: copy.start()])
    return set(map(printable_bytes, found))


def signature(symbols: SymbolTable, index: int) -> bytes:
    """The name with its parameters, which tell overloads apart."""
    return printable_bytes(demangle(symbols.mangled(index), True))

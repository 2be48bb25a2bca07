# cython: boundscheck=True
"""Reads the pseudo-probes that Clang leaves in a binary, one for each block and call of the source.

The section is a list of function bodies. A body is the hash of a name, its probes, and the bodies
that were inlined in it. A probe's address is relative to the one before.
"""

import cython
from cython.cimports.brstack.util.arrays import append
from cython.cimports.brstack.util.few_words import FewWords
from cython.cimports.libc.stdint import uint64_t

from brstack.util.rows import Rows

# `function` is the hash of the outermost function. The copies of a probe share `body` and `index`.
PROBE = ("function", "body", "index", "address")

_IS_RELATIVE = cython.declare(cython.uchar, 0x80)
_HAS_DISCRIMINATOR = cython.declare(cython.uchar, 0x40)
# Such a probe only names the symbol that the next ones lie in.
_IS_SENTINEL = cython.declare(cython.uchar, 0x20)


def name_hash(name: bytes) -> int:
    from hashlib import md5

    return int.from_bytes(md5(name, usedforsecurity=False).digest()[:8], "little")


@cython.final
@cython.cclass
class ProbeReader:
    """`starts` has the addresses of the wanted symbols, by the hashes of their names."""

    _data: bytes
    _starts: dict[int, int]
    _at: cython.Py_ssize_t
    _address: uint64_t
    _is_wanted: cython.bint
    _bodies: dict[tuple[int, int, int], int]
    _rows: bytearray

    def __init__(self, section: bytes, starts: dict[int, int]) -> None:
        self._data, self._starts, self._bodies, self._rows = section, starts, {}, bytearray()

    def probes(self) -> Rows:
        """Raises IndexError if the section is cut short."""
        while self._at < len(self._data):
            function: uint64_t = self._word()
            self._enter(function)
            # For each open body: its number, and how many inlined ones are still to come.
            waiting = [self._body(function, 0, 0, function)]
            while waiting:
                body, left = waiting.pop()
                if left:
                    site: uint64_t = self._number(False)
                    waiting += (body, left - 1), self._body(function, body, site, self._word())
        return Rows(PROBE, self._rows)

    @cython.cfunc
    def _body(
        self, function: uint64_t, outer: uint64_t, site: uint64_t, name: uint64_t
    ) -> tuple[int, int]:
        row = cython.declare(FewWords)
        row[0] = function
        row[1] = self._bodies.setdefault((outer, site, name), len(self._bodies) + 1)
        count: uint64_t = self._number(False)
        inlined = self._number(False)
        while count:
            count -= 1
            row[2] = self._number(False)
            flags: cython.uchar = self._byte()
            if flags & _IS_RELATIVE:
                self._address += self._number(True)
            elif flags & _IS_SENTINEL:
                self._enter(self._word())
            else:
                self._address = self._word()
            if flags & _HAS_DISCRIMINATOR:
                self._number(False)
            if self._is_wanted and not flags & _IS_SENTINEL:
                row[3] = self._address
                append(self._rows, row, 32)
        return row[1], inlined

    @cython.cfunc
    def _enter(self, symbol: uint64_t) -> cython.int:
        self._address, self._is_wanted = self._starts.get(symbol, 0), symbol in self._starts
        return 0

    @cython.cfunc
    def _byte(self) -> cython.uchar:
        self._at += 1
        return self._data[self._at - 1]

    @cython.cfunc
    def _word(self) -> uint64_t:
        word: uint64_t = 0
        shift: cython.int
        for shift in range(0, 64, 8):
            word |= cython.cast(uint64_t, self._byte()) << shift
        return word

    @cython.cfunc
    def _number(self, is_signed: cython.bint) -> uint64_t:
        """LEB128."""
        number: uint64_t = 0
        shift: cython.int = 0
        byte: uint64_t = 0x80
        while byte & 0x80 and shift < 64:
            byte = self._byte()
            number |= (byte & 0x7F) << shift
            shift += 7
        if is_signed and byte & 0x40 and shift < 64:
            number -= cython.cast(uint64_t, 1) << shift
        return number

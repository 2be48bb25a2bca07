# cython: boundscheck=False
"""Steps through two threads' spans together, for as long as their branches are alike."""

from __future__ import annotations

import cython
from cython.cimports.brstack.util.bits import bytearray_words, bytes_start
from cython.cimports.libc.stdint import uint32_t, uint64_t


@cython.final
@cython.cclass
class Cursor:
    """A place `at` one of a piece's span `numbers`.

    `keys` has a word for each span: equal for like branches, and 0 for one that is passed over.
    """

    keys = cython.declare(bytearray, visibility="readonly")
    numbers = cython.declare(bytes, visibility="public")
    at = cython.declare(uint64_t, visibility="public")

    def __init__(self) -> None:
        self.keys, self.numbers = bytearray(), b""

    @property
    def is_spent(self) -> bool:
        return 4 * self.at == cython.cast(uint64_t, len(self.numbers))

    def skip(self) -> None:
        """Moves on to a span that has a key, if one is left."""
        number = cython.cast(cython.pointer[uint32_t], bytes_start(self.numbers))
        key = bytearray_words(self.keys)
        at: uint64_t = self.at
        end: uint64_t = len(self.numbers) // 4
        while at < end and not key[number[at]]:
            at += 1
        self.at = at

    def match(self, other: Cursor) -> int:
        """Moves both on, until they differ or one is spent. Returns how many keys were equal."""
        mine = cython.cast(cython.pointer[uint32_t], bytes_start(self.numbers))
        theirs = cython.cast(cython.pointer[uint32_t], bytes_start(other.numbers))
        my_keys, their_keys = bytearray_words(self.keys), bytearray_words(other.keys)
        here: uint64_t = self.at
        there: uint64_t = other.at
        my_end: uint64_t = len(self.numbers) // 4
        their_end: uint64_t = len(other.numbers) // 4
        equal: uint64_t = 0
        while here < my_end and there < their_end:
            one: uint64_t = my_keys[mine[here]]
            another: uint64_t = their_keys[theirs[there]]
            if one == another:
                equal += one != 0
                here, there = here + 1, there + 1
            elif not one:
                here += 1
            elif not another:
                there += 1
            else:
                break
        self.at, other.at = here, there
        return equal

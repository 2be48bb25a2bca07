# cython: boundscheck=False, infer_types=True
"""Remembers how the addresses in branch stacks are spelled, a whole symbol or mapping at a time."""

from typing import TYPE_CHECKING

import cython
from cython.cimports.brstack.outputs.script.address_range import (
    HINTS,
    AddressRange,
    covers,
    hint,
    texts,
)
from cython.cimports.brstack.outputs.script.memory import Memory
from cython.cimports.brstack.util.bits import bytes_start
from cython.cimports.brstack.util.memo import Memo, claim, clear, release
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy

if TYPE_CHECKING:
    from brstack.symbols.spaces import AddressSpaces

_MOST_BYTES = cython.declare(int64_t, 32 << 20)
_MOST_PAGES = cython.declare(uint64_t, 100_000)
# Each range starts a line of the cache.
_LINE = cython.declare(int64_t, 64)
# A reader may copy this much past a text's end.
_SPARE = 1 << 10


class Ranges:
    """The ranges that have been found, cut at page boundaries and listed by page.

    Each is stored with its two texts after it. Place 0 holds one that covers nothing, since no key
    is 0. A hint is the place of the range that was last found for some 16 addresses. `retired` has
    earlier stores, until the caller clears it: that may still hold a range of theirs.
    """

    if TYPE_CHECKING:
        pages: Memo
        storage: Memory

    def __init__(self, fields: frozenset[str], spaces: "AddressSpaces") -> None:
        self.is_bare, self.has_dso = "brstack" in fields, "dso" in fields
        self.has_symbol = not self.is_bare and "brstacksym" in fields
        self.spaces, self.space, self.space_key = spaces, spaces.kernel, 0
        self.retired = list[Memory]()
        self.forget(0)

    def __dealloc__(self) -> None:
        release(cython.address(self.pages))

    def search(
        self, pid: uint64_t, key: uint64_t, address: uint64_t
    ) -> cython.pointer[AddressRange]:
        place: uint64_t = self.newest(key, address)[0]
        while place and not covers(self.at(place), key, address):
            place = self.at(place)[0].next
        if not place:
            place = self.add(pid, key, address)
        hint(self.hints, key, address)[0] = place
        return self.at(place)

    def at(self, place: uint64_t) -> cython.pointer[AddressRange]:
        return cython.cast(cython.pointer[AddressRange], self.store + place)

    def newest(self, key: uint64_t, address: uint64_t) -> cython.pointer[uint64_t]:
        """Where the page's list starts."""
        return claim(cython.address(self.pages), address >> 12, 0, 0, key)[0].values

    def forget(self, extra: int64_t) -> cython.int:
        self.retired.append(self.storage)
        self.storage, self.hint_storage = Memory(_MOST_BYTES + extra + _SPARE), Memory(4 * HINTS)
        self.store: cython.p_char = self.storage.start
        self.used: int64_t = _LINE
        self.hints = cython.cast(cython.pointer[uint32_t], self.hint_storage.start)
        clear(cython.address(self.pages))
        return 0

    def add(self, pid: uint64_t, key: uint64_t, address: uint64_t) -> int64_t:
        before: bytes
        after: bytes
        first: uint64_t
        last: uint64_t
        if key != self.space_key:
            self.space, self.space_key = self.spaces.of(pid), key
        after = b"(%b)" % self.space.dso(address) if self.has_dso else b""
        if self.has_symbol:
            first, last, before, base = self.space.symbol_extent(address)
            before += b"" if base is None else b"+0x"
        else:
            first, last, _ = self.space.extent(address)
            before, base = (
                b"0x",
                0 if self.is_bare else (address - self.space.offset(address)) % 2**64,
            )
        first, last = max(first, address >> 12 << 12), min(last, address | 0xFFF)
        size: int64_t = cython.sizeof(AddressRange) + len(before) + len(after) + _LINE - 1 & -_LINE
        if self.used + size > _MOST_BYTES or self.pages.used > _MOST_PAGES:
            self.forget(size)
        place, self.used = self.used, self.used + size
        range_, newest = self.at(place), self.newest(key, address)
        range_[0].first, range_[0].extent, range_[0].key = first, last - first, key
        range_[0].base, range_[0].shown = base or 0, 0 if base is None else -1
        range_[0].before, range_[0].after = len(before), len(after)
        range_[0].next, newest[0] = newest[0], place
        memcpy(texts(range_), bytes_start(before), len(before))
        memcpy(texts(range_) + len(before), bytes_start(after), len(after))
        at: uint64_t
        for at in range(first >> 4, (last >> 4) + 1):
            hint(self.hints, key, at << 4)[0] = place
        return place

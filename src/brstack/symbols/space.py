# cython: boundscheck=False
"""One process's mappings at one time, and the look-ups by address that go through them."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING

import cython
from cython.cimports.libc.stdint import uint64_t

from brstack.symbols.image import Image
from brstack.util.text import printable

if TYPE_CHECKING:
    from brstack.symbols.lines import Frame

_keys = count(1)


@cython.final
@cython.cclass
class Region:
    """One mapping: the addresses from `start` up to `end`. Its image's offset 0 is at `base`."""

    start = cython.declare(uint64_t, visibility="readonly")
    end = cython.declare(uint64_t, visibility="readonly")
    base = cython.declare(uint64_t, visibility="readonly")
    # Called when the image is first needed, since a pipe gives build ids after the mappings.
    source: Callable[[], Image]
    name: bytes

    def __init__(
        self, start: uint64_t, end: uint64_t, base: uint64_t, source: Callable[[], Image]
    ) -> None:
        self.start = start
        self.end = end
        self.base = base
        self.source = source
        self.name = b""

    @property
    def image(self) -> Image:
        return self.source()

    def file_offset(self, address: uint64_t) -> int:
        return address - self.base

    @cython.ccall
    def spanning(self, start: uint64_t, end: uint64_t) -> Region:
        return Region(start, end, self.base, self.source)


@cython.final
@cython.cclass
class Space:
    """One process's address space: which image each address lies in.

    Whatever a space has answered, every space with the same `key` answers too.
    """

    key = cython.declare(uint64_t, visibility="readonly")
    regions: list[Region]
    kernel: Space
    # Another process has this space too, or someone was told that an address is unmapped.
    shared = cython.declare(cython.bint, visibility="public")
    missed: cython.bint

    def __init__(self, kernel: Space | None = None, like: Space | None = None) -> None:
        self.key = next(_keys)
        self.regions = [] if like is None else like.regions.copy()
        self.kernel = cython.cast(Space, kernel)

    def with_region(self, new: Region) -> Space:
        """The space after a mapping, which replaces whatever it overlaps."""
        first: cython.Py_ssize_t = self.after(new.start)
        last: cython.Py_ssize_t = first
        while last < len(self.regions) and self.at(last).start < new.end:
            last += 1
        pieces = [new]
        if first < last:
            low: Region = self.at(first)
            high: Region = self.at(last - 1)
            covered: cython.bint = low.start <= new.start and new.end <= low.end
            if covered and low.base == new.base and low.source is new.source:
                return self
            if low.start < new.start:
                pieces.insert(0, low.spanning(low.start, new.start))
            if new.end < high.end:
                pieces.append(high.spanning(new.end, high.end))
        result: Space = self
        if first < last or self.shared or self.missed:
            result = Space(self.kernel, self)
        result.regions[first:last] = pieces
        return result

    @cython.cfunc
    @cython.inline
    def at(self, index: cython.Py_ssize_t) -> Region:
        return self.regions[index]

    @cython.cfunc
    def after(self, address: uint64_t) -> cython.Py_ssize_t:
        """The index of the first region that ends above the address."""
        low: cython.Py_ssize_t = 0
        high: cython.Py_ssize_t = len(self.regions)
        while low < high:
            middle: cython.Py_ssize_t = (low + high) >> 1
            if self.at(middle).end <= address:
                low = middle + 1
            else:
                high = middle
        return low

    def peek(self, address: uint64_t) -> Region | None:
        """The process's own region at an address, with no promise about later answers."""
        index: cython.Py_ssize_t = self.after(address)
        if index < len(self.regions) and self.at(index).start <= address:
            return self.at(index)
        return None

    @cython.ccall
    def find(self, address: uint64_t) -> Region | None:
        index: cython.Py_ssize_t = self.after(address)
        if index < len(self.regions) and self.at(index).start <= address:
            return self.at(index)
        self.missed = True
        return None if self.kernel is None else self.kernel.find(address)

    @cython.ccall
    def extent(self, address: uint64_t) -> tuple[int, int, Region | None]:
        """The first and last of some addresses around this one that have its region, or none."""
        index: cython.Py_ssize_t = self.after(address)
        region: Region
        first: uint64_t = self.at(index - 1).end if index else 0
        last: uint64_t = ~cython.cast(uint64_t, 0)
        if index < len(self.regions):
            region = self.at(index)
            if region.start <= address:
                return region.start, region.end - 1, region
            last = region.start - 1
        self.missed = True
        if self.kernel is None:
            return first, last, None
        outer = self.kernel.extent(address)
        return max(first, outer[0]), min(last, outer[1]), outer[2]

    def symbol_extent(self, address: uint64_t) -> tuple[int, int, bytes, int | None]:
        """As `extent`, but for the address's symbol. Also gives its name and its start."""
        first: uint64_t
        last: uint64_t
        region: Region | None
        first, last, region = self.extent(address)
        if region is None:
            return first, last, b"[unknown]", None
        below: uint64_t
        above: uint64_t
        below, above, name, offset = region.source().symbols.surroundings(address - region.base)
        first, last = address - min(below, address - first), address + min(above, last - address)
        start = None if offset is None else address - cython.cast(uint64_t, offset)
        return first, last, name, start

    def dso(self, address: uint64_t) -> bytes:
        region = self.find(address)
        if region is None:
            return b"[unknown]"
        if not region.name:
            region.name = printable(region.source().path).encode()
        return region.name

    def symbol(self, address: uint64_t) -> bytes:
        _, _, name, _ = self.symbol_extent(address)
        return name

    def symoff(self, address: uint64_t) -> bytes:
        _, _, name, start = self.symbol_extent(address)
        return name if start is None else b"%b+0x%x" % (name, (address - start) % 2**64)

    def offset(self, address: uint64_t) -> int:
        """The file offset. Where there is no file, and in the kernel, the address itself."""
        region = self.find(address)
        if region is None or region.source().binary.in_kernel:
            return address
        return address - region.base

    def code(self, address: uint64_t, size: uint64_t) -> bytes:
        region = self.find(address)
        if region is None:
            return b""
        return region.source().code(address - region.base, min(size, region.end - address))

    def line(self, address: uint64_t) -> Frame | None:
        region = self.find(address)
        return None if region is None else region.source().line(address - region.base)

    def frames(self, address: uint64_t) -> list[Frame]:
        region = self.find(address)
        return [] if region is None else region.source().frames(address - region.base)

# cython: boundscheck=False
"""What the counters of one cache stand for. Each thread has its own copy of the counters."""

from typing import TYPE_CHECKING

import cython
from cython.cimports.brstack.stream.log_cursor import Site
from cython.cimports.brstack.util.arrays import append
from cython.cimports.brstack.util.bits import bytearray_start
from cython.cimports.libc.stdint import uint32_t, uint64_t

from brstack.engines.software.cache import layout

if TYPE_CHECKING:  # the compiler has these from counter_table.pxd
    from cython.cimports.brstack.engines.software.cache.counter_table import Range, Target

_PAIR_HASH = cython.declare(uint32_t, layout.PAIR_HASH)
_PAIR_SHIFT = cython.declare(uint32_t, 32 - layout.PAIR_BITS)


class CounterTable:
    """By a counter's number, its range and the site that ends that. Number 0 is not in use."""

    def __init__(self, thread_size: int) -> None:
        self.most = layout.most_counters(thread_size)
        self.to_pairs = layout.to_pairs(self.most)
        self.sites, self.ranges = bytearray(cython.sizeof(Site)), bytearray(cython.sizeof(Range))
        self.targets, self.count = bytearray(), 1

    def add(self, last: Site, counted: Range) -> None:
        append(self.sites, cython.address(last), cython.sizeof(Site))
        append(self.ranges, cython.address(counted), cython.sizeof(Range))
        self.count += 1

    def add_target(self, place: uint64_t, key: uint32_t) -> None:
        """Keys must rise, and be even: a pair's count can carry into its key."""
        target = cython.declare(Target)
        target.place, target.key = place, key
        append(self.targets, cython.address(target), cython.sizeof(Target))

    def site(self, number: uint32_t) -> Site:
        return cython.cast(cython.pointer[Site], bytearray_start(self.sites))[number]

    def range(self, number: uint32_t) -> Range:
        return cython.cast(cython.pointer[Range], bytearray_start(self.ranges))[number]

    def target(self, key: uint32_t) -> uint64_t:
        """The place, or 0."""
        targets = cython.cast(cython.pointer[Target], bytearray_start(self.targets))
        low: uint64_t = 0
        high: uint64_t = len(self.targets) // cython.sizeof(Target)
        while low < high:
            middle: uint64_t = (low + high) // 2
            if targets[middle].key == key:
                return targets[middle].place
            if targets[middle].key < key:
                low = middle + 1
            else:
                high = middle
        return 0

    def pair_distance(self, key: uint32_t) -> uint32_t:
        """From a range's counter to that of its pair with this target."""
        return self.to_pairs + 8 * (cython.cast(uint32_t, key * _PAIR_HASH) >> _PAIR_SHIFT)

# cython: boundscheck=False
"""Puts unwind rules in a code cache, where the threads of every process that shares it look."""

from collections.abc import Sequence

import cython
from cython.cimports.brstack.engines.software.tracing import kernel
from cython.cimports.brstack.engines.software.x86_64.writer import CodeWriter
from cython.cimports.libc.stdint import uint32_t, uint64_t

from brstack.engines.software.cache import layout
from brstack.engines.software.x86_64 import stack_walk

_BUCKETS = cython.declare(uint32_t, layout.PAD_BUCKETS)
_SHIFT = cython.declare(uint32_t, 32 - layout.PAD_BUCKET_BITS)
_HASH = cython.declare(uint32_t, stack_walk.RULE_HASH)
_RULE_SIZE = cython.declare(uint32_t, stack_walk.RULE_SIZE)
_LAST_BYTE = cython.declare(uint64_t, stack_walk.RULE_GRANULE - 1)
_PAGE = cython.declare(uint32_t, layout.PAGE)


@cython.final
@cython.cclass
class RuleTable:
    """Keeps its nodes together in whole pages, so that a new process faults on few of them."""

    _writer: CodeWriter
    _next: uint32_t

    def __init__(self, writer: CodeWriter) -> None:
        self._writer = writer

    def has(self, place: uint64_t) -> bool:
        key: uint64_t = ~(place | _LAST_BYTE)
        at: uint32_t = self._bucket(key)[0]
        while at:
            node = cython.cast(cython.p_uint, self._writer.window + at)
            is_same: cython.bint = cython.cast(cython.p_ulong, node)[0] == key
            if is_same and node[4] <= place & _LAST_BYTE <= node[5]:
                return True
            at = node[2]
        return False

    def add(self, start: uint64_t, end: uint64_t, rule: Sequence[int]) -> bool:
        """Takes places and their Rule, of a kind up to UNKNOWN. Returns False if it doesn't fit."""
        kind, offset, saved_fp = rule
        if (offset | saved_fp) % 8 or offset >> 24 or saved_fp >> 11:
            return False
        packed: uint32_t = (offset | kind) << 8 | saved_fp >> 3
        while start < end:
            if not self._next % _PAGE:
                self._next = self._writer.top + -self._writer.top % _PAGE
                self._writer.top = self._next + _PAGE
            last: uint64_t = start | _LAST_BYTE
            bucket: cython.p_uint = self._bucket(~last)
            node = cython.cast(cython.p_uint, self._writer.window + self._next)
            cython.cast(cython.p_ulong, node)[0] = ~last
            node[2], node[3] = bucket[0], packed
            node[4], node[5] = start & _LAST_BYTE, min(last, end - 1) & _LAST_BYTE
            kernel.synchronize()  # threads are searching
            bucket[0] = self._next
            self._next += _RULE_SIZE
            start = last + 1
        return True

    @cython.cfunc
    @cython.exceptval(check=False)
    def _bucket(self, key: uint64_t) -> cython.p_uint:
        buckets = cython.cast(cython.p_uint, self._writer.window + _BUCKETS)
        return buckets + (cython.cast(uint32_t, key * _HASH) >> _SHIFT)

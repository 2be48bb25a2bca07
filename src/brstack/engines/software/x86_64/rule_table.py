# cython: boundscheck=False
"""Puts unwind rules in a code cache, where the threads of every process that shares it look."""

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
_PAGE = cython.declare(uint32_t, layout.PAGE)


@cython.final
@cython.cclass
class RuleTable:
    """Keeps its nodes together in whole pages, so that a new process faults on few of them."""

    _writer: CodeWriter
    _next: uint32_t

    def __init__(self, writer: CodeWriter) -> None:
        self._writer = writer

    def add(self, place: uint64_t, kind: uint32_t, offset: int, saved_fp: int) -> bool:
        """Takes a Rule of a kind up to UNKNOWN. Returns False if it is there, or does not fit."""
        if (offset | saved_fp) % 8 or offset >> 24 or saved_fp >> 11:
            return False
        window: cython.p_uchar = self._writer.window
        key: uint64_t = ~place
        bucket = cython.cast(cython.p_uint, window + _BUCKETS)
        bucket += cython.cast(uint32_t, key * _HASH) >> _SHIFT
        at: uint32_t = bucket[0]
        while at:
            if cython.cast(cython.p_ulong, window + at)[0] == key:
                return False
            at = cython.cast(cython.p_uint, window + at)[2]
        if not self._next % _PAGE:
            self._next = self._writer.top + -self._writer.top % _PAGE
            self._writer.top = self._next + _PAGE
        rule: uint64_t = (offset | kind) << 8 | saved_fp >> 3
        node = cython.cast(cython.p_ulong, window + self._next)
        node[0], node[1] = key, rule << 32 | bucket[0]
        kernel.synchronize()  # threads are searching
        bucket[0] = self._next
        self._next += _RULE_SIZE
        return True

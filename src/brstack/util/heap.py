# cython: boundscheck=False
"""Makes memory cheaper for a command that is about to fill tens of megabytes."""

from functools import cache

import cython
from cython.cimports.brstack.util.malloc import MADV_HUGEPAGE, free, madvise, malloc
from cython.cimports.libc.stdint import uint64_t

import brstack.util.rows  # noqa: F401 (after which glibc takes blocks of this size from its heap)

_BLOCK = cython.declare(uint64_t, 28 << 20)


@cache
def use_huge_pages() -> None:
    """The heap's next 224 MB then take 512 times fewer faults. None of it is touched here."""
    _prepare(8)


@cython.cfunc
def _prepare(blocks: cython.int) -> cython.int:
    # The last is never freed, so that glibc does not give the others back.
    block: cython.p_void = malloc(_BLOCK if blocks else 1 << 20)
    if block and blocks:
        start: uint64_t = cython.cast(uint64_t, block) >> 12 << 12
        madvise(cython.cast(cython.p_void, start), _BLOCK + 4096, MADV_HUGEPAGE)
        _prepare(blocks - 1)
        free(block)
    return 0

# cython: boundscheck=False, infer_types=True
"""Large buffers and tables for `script`."""

import mmap
from contextlib import suppress

import cython
from cython.cimports.brstack.model.layout import WritableBytes
from cython.cimports.libc.stdint import int64_t, uint64_t

_HUGE_PAGE = 2 << 20


class Memory:
    """Zeros that take no room until they are used."""

    def __init__(self, size: int) -> None:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
        whole: WritableBytes = memoryview(mapping)
        skip: int64_t = -cython.cast(uint64_t, cython.address(whole[0])) % _HUGE_PAGE
        self.view = memoryview(mapping)[skip:]
        self.start = cython.cast(cython.p_char, cython.address(whole[skip]))
        # Small pages would cost a TLB miss for most entries of a large program.
        if size >= _HUGE_PAGE:
            with suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE, skip, size)

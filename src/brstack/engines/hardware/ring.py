# cython: boundscheck=False
"""Takes records out of a perf event's ring. Compiled for the sake of the memory barriers."""

import mmap

import cython
from cython.cimports.brstack.engines.hardware.atomic import ACQUIRE, RELEASE, load, store
from cython.cimports.brstack.model.layout import WritableBytes
from cython.cimports.libc.stdint import uint64_t

# Where perf_event_mmap_page keeps data_head and data_tail.
HEAD_OFFSET = 1024
TAIL_OFFSET = 1032


def drain(ring: mmap.mmap) -> bytes:
    """The whole records that have arrived, with one that wraps around the end made whole.

    The ring is a control page followed by a power of two of data bytes.
    """
    with memoryview(ring) as pages:
        data = pages[mmap.PAGESIZE :]
        control: WritableBytes = pages[: mmap.PAGESIZE]
        head_at: cython.Py_ssize_t = HEAD_OFFSET
        tail_at: cython.Py_ssize_t = TAIL_OFFSET
        head = cython.cast(cython.pointer[uint64_t], cython.address(control[head_at]))
        tail = cython.cast(cython.pointer[uint64_t], cython.address(control[tail_at]))
        end: uint64_t = load(head, ACQUIRE)
        size: cython.Py_ssize_t = end - tail[0]
        start: cython.Py_ssize_t = tail[0] % len(data)
        first = data[start : start + size]
        records = b"".join((first, data[: size - len(first)]))
        store(tail, end, RELEASE)
    return records

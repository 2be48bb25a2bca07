"""Finds the pages of shared memory that are in use. To read the others would allocate them."""

import ctypes
import struct

from brstack.engines.common import libc
from brstack.engines.software.backend import syscalls
from brstack.engines.software.cache.layout import PAGE

_SHM_INFO = 14
# The kernel's struct shm_info, whose fourth field counts the pages that are in swap.
_USAGE = struct.Struct("24xQ16x")


def touched_pages(address: int, size: int) -> bytes:
    """A byte for each page, which is even if the page has never been written to."""
    pages = ctypes.create_string_buffer(-(-size // PAGE))
    libc.syscall(syscalls.MINCORE, address, size, ctypes.addressof(pages))
    # That says which are in memory, and so is the answer only if none has gone to swap.
    usage = ctypes.create_string_buffer(_USAGE.size)
    libc.shmctl(0, _SHM_INFO, ctypes.addressof(usage))
    return b"\1" * len(pages) if _USAGE.unpack(usage.raw)[0] else pages.raw

# cython: infer_types=True
"""A file in memory that survives being cut short.

Touching a mapped page that its file no longer has raises SIGBUS, which would end the process. The
handler here puts zeros in its place, and the reader learns of that from `has_changed`.
"""

import mmap
from typing import Self

import cython
from cython.cimports.brstack.formats.signals import (
    MAP_ANONYMOUS,
    MAP_FIXED,
    MAP_PRIVATE,
    PROT_READ,
    SA_SIGINFO,
    SIGBUS,
    Action,
    SignalInfo,
    map_memory,
    raise_signal,
    sigaction,
)
from cython.cimports.brstack.model.layout import Bytes
from cython.cimports.brstack.util.bits import bytes_start
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memset

from brstack.model.errors import UsageError

_PAGE = cython.declare(uint64_t, mmap.PAGESIZE)
_MOST_FILES = cython.declare(uint64_t, 1 << 16)
# Three words for each file: its address, its size (0 in a free slot), and whether it faulted.
_TABLE = bytes(24 * _MOST_FILES)
_slots = cython.declare(
    cython.pointer[uint64_t], cython.cast(cython.pointer[uint64_t], bytes_start(_TABLE))
)
_earlier_action = cython.declare(Action)


class MappedFile(mmap.mmap):
    """The whole of a file that is not empty, for reading."""

    _slot = -1
    _ending = b""

    def __new__(cls, descriptor: int) -> Self:
        return super().__new__(cls, descriptor, 0, access=mmap.ACCESS_READ)

    def __init__(self, descriptor: int) -> None:
        self._slot = _guard(memoryview(self))
        self._ending = self[-mmap.PAGESIZE :]

    @property
    def has_changed(self) -> bool:
        """If so, what was read since this was last false may be zeros."""
        # A cut inside the last page raises no fault. Any other makes this slice raise one.
        return self[-mmap.PAGESIZE :] != self._ending or bool(_slots[self._slot + 2])

    def __del__(self) -> None:
        if self._slot >= 0:
            _slots[self._slot + 1] = 0


@cython.cfunc
def _guard(contents: Bytes) -> uint64_t:
    _install_handler()
    slot: uint64_t
    for slot in range(0, 3 * _MOST_FILES, 3):
        if not _slots[slot + 1]:
            _slots[slot] = cython.cast(cython.size_t, cython.address(contents[0]))
            _slots[slot + 1], _slots[slot + 2] = len(contents), False
            return slot
    raise UsageError(f"at most {_MOST_FILES} files can be read at once")


@cython.cfunc
def _install_handler() -> cython.void:
    """Only once: a later handler may pass faults on to this one, and must not get them back."""
    if not _slots[0]:
        action = cython.declare(Action)
        memset(cython.address(action), 0, cython.sizeof(Action))
        action.sa_sigaction, action.sa_flags = _on_fault, SA_SIGINFO
        sigaction(SIGBUS, cython.address(action), cython.address(_earlier_action))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _on_fault(
    number: cython.int, signal: cython.pointer[SignalInfo], context: cython.p_void
) -> cython.void:
    page: uint64_t = cython.cast(cython.size_t, signal[0].si_addr) // _PAGE * _PAGE
    slot: uint64_t
    for slot in range(0, 3 * _MOST_FILES, 3):
        if page - _slots[slot] < _slots[slot + 1]:
            start, size = cython.cast(cython.p_void, page), _slots[slot] + _slots[slot + 1] - page
            _slots[slot + 2] = True
            flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED
            if map_memory(start, size, PROT_READ, flags, -1, 0) == start:
                return
    # The fault is someone else's.
    sigaction(number, cython.address(_earlier_action), cython.NULL)
    raise_signal(number)

# cython: boundscheck=False
"""Sends a stopped thread into the cache. It is compiled because the thread stands still meanwhile.

Registers and slots are passed by their addresses.
"""

import cython
from cython.cimports.brstack.engines.software.x86_64.intrinsics import read_tsc
from cython.cimports.libc.stdint import uint64_t

from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.x86_64 import registers as names
from brstack.engines.software.x86_64.state import saved_slot

_R11 = cython.declare(cython.int, names.NAMES.index("r11"))
_R10 = cython.declare(cython.int, names.NAMES.index("r10"))
_CALL = cython.declare(cython.int, names.NAMES.index("call"))
_RIP = cython.declare(cython.int, names.NAMES.index("pc"))
_GS_BASE = cython.declare(cython.int, names.NAMES.index("gs_base"))

# An answer to a request from its last stay would send a thread astray.
_STALE = Slot.LOG, Slot.START, Slot.HEAD, Slot.TAIL, Slot.STOP, Slot.LEFT, Slot.REQUEST
_CLEARED = tuple(slot // 8 for slot in _STALE)
_PROGRAM_GS = cython.declare(cython.int, Slot.PROGRAM_BASE // 8)
_PC = cython.declare(cython.int, Slot.PC // 8)
_SAVED_R11 = cython.declare(cython.int, saved_slot("r11") // 8)
_SAVED_R10 = cython.declare(cython.int, saved_slot("r10") // 8)


def ticks() -> int:
    """The clock that threads stamp their logs with."""
    return read_tsc()


def send_in(
    registers_at: cython.size_t, slots_at: cython.size_t, thread_base: uint64_t, routine: uint64_t
) -> None:
    """Changes a thread's registers, and its slots, so that it goes on at `routine`."""
    registers = cython.cast(cython.p_ulong, registers_at)
    slots = cython.cast(cython.p_ulong, slots_at)
    slot: cython.int
    for slot in _CLEARED:
        slots[slot] = 0
    slots[_PROGRAM_GS], registers[_GS_BASE] = registers[_GS_BASE], thread_base
    slots[_SAVED_R11], registers[_R11] = registers[_R11], 0
    slots[_SAVED_R10] = registers[_R10]
    slots[_PC], registers[_RIP] = registers[_RIP], routine
    registers[_CALL] = cython.cast(uint64_t, -1)

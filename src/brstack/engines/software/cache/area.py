"""The supervisor's view of one thread's area: its slots, its log, its tables and its ring."""

import struct
from typing import TYPE_CHECKING

from brstack.engines.common import libc
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.layout import Slot

if TYPE_CHECKING:
    from brstack.engines.software.cache.arena import Arena

_EMPTY_LOG = struct.pack("4xI8x", 1) * (layout.THREAD_BASE // layout.ENTRY_SIZE)
_CLEAN_START = _EMPTY_LOG + bytes(layout.LANDINGS)


class ThreadArea:
    """One thread's part of the shared memory.

    The thread can write to all of it, so nothing that is read from it is trusted.
    """

    def __init__(self, arena: "Arena", number: int, misses: tuple[int, int]) -> None:
        """`misses` are the routines for a return, and for another branch, that its tables lack."""
        self.segment, address = arena.find_area(number)
        # The thread's base as we have it, and as the process does.
        self.address = address + layout.THREAD_BASE
        self.thread_base = arena.base + arena.area_offset(number) + layout.THREAD_BASE
        self.mailbox = self.address + Slot.REQUEST
        self._bytes = libc.view(address, arena.thread_size)
        self._words = self._bytes[layout.THREAD_BASE :].cast("Q")
        self._no_landing, self._no_pad = (struct.pack("Q", each) for each in misses)
        self._bytes[: len(_CLEAN_START)] = _CLEAN_START
        self[Slot.SELF] = self.thread_base
        self[Slot.EXIT] = arena.base + layout.EXITS + number * layout.EXIT_SIZE
        self.forget_targets()

    def __getitem__(self, offset: int) -> int:
        return self._words[offset >> 3]

    def __setitem__(self, offset: int, value: int) -> None:
        self._words[offset >> 3] = value & 0xFFFF_FFFF_FFFF_FFFF

    def signed(self, offset: int) -> int:
        return signed(self[offset])

    def log_word(self, offset: int) -> int:
        return int.from_bytes(self._bytes[layout.THREAD_BASE + offset :][:8], "little")

    def write(self, offset: int, data: bytes) -> None:
        start = layout.THREAD_BASE + offset
        self._bytes[start : start + len(data)] = data

    def forget_calls(self) -> None:
        """Sends the returns from all calls so far through a search. The thread may be running."""
        self.write(layout.LANDINGS, self._no_landing * 256)

    def forget_targets(self) -> None:
        """The same for every indirect branch."""
        self.forget_calls()
        self.write(layout.RECENT_PADS, self._no_pad * (layout.RECENT_PADS_SIZE // 8))


def signed(word: int) -> int:
    return word - (word >> 63 << 64)

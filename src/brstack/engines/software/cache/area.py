"""The supervisor's view of one thread's area: its slots, its log and its outbox."""

import struct

from brstack.engines.software import libc
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.layout import Slot

_PATIENCE_NS = 50_000_000


class ThreadArea:
    def __init__(self, address: int, offset: int, base: int, exit_offset: int) -> None:
        """`address` is ours; the process has it at `base + offset`."""
        self.address = address + layout.GS_BASE
        self.gs_base = base + offset + layout.GS_BASE
        self.mailbox = self.address + Slot.REQUEST
        self._bytes = libc.view(address, layout.THREAD_SIZE)
        self._words = self._bytes[layout.GS_BASE :].cast("Q")
        self[Slot.SELF] = self.gs_base
        self[Slot.EXIT] = base + exit_offset
        self[Slot.NANOSECONDS] = _PATIENCE_NS

    def __getitem__(self, offset: int) -> int:
        return self._words[offset >> 3]

    def __setitem__(self, offset: int, value: int) -> None:
        self._words[offset >> 3] = value & 0xFFFF_FFFF_FFFF_FFFF

    def signed(self, offset: int) -> int:
        return signed(self[offset])

    def saved(self, register: str) -> int:
        return self[layout.saved_slot(register)]

    def save(self, register: str, value: int) -> None:
        self[layout.saved_slot(register)] = value

    def write(self, offset: int, data: bytes) -> None:
        start = layout.GS_BASE + offset
        self._bytes[start : start + len(data)] = data

    def forget_calls(self, unexpected_return: int) -> None:
        self.write(layout.RETURNS, struct.pack("I", unexpected_return) * 256)


def signed(word: int) -> int:
    return word - (word >> 63 << 64)

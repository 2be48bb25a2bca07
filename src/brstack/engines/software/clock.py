"""Relates the TSC, which threads stamp their logs with, to CLOCK_MONOTONIC."""

import ctypes
import mmap
import time

from brstack.engines.software.cache.assembler import Assembler


class Clock:
    def __init__(self) -> None:
        self._page = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_WRITE | mmap.PROT_EXEC)
        self._page.write(Assembler()("rdtsc; shl rdx, 32; or rax, rdx; retnq").finish().code)
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._page))
        self._ticks = ctypes.CFUNCTYPE(ctypes.c_uint64)(address)
        self._first = self._pair()

    def reading(self) -> tuple[int, int, float]:
        """The TSC, the time, and nanoseconds per tick."""
        ticks, now = self._pair()
        return ticks, now, (now - self._first[1]) / (ticks - self._first[0])

    def time_of(self, ticks: int) -> int:
        ticks_now, now, scale = self.reading()
        return now - int(max(ticks_now - ticks, 0) * scale)

    def _pair(self) -> tuple[int, int]:
        while True:
            before = time.monotonic_ns()
            ticks = self._ticks()
            now = time.monotonic_ns()
            if now - before < 20_000:  # not preempted in between
                return ticks, now

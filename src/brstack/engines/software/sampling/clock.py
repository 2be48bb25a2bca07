"""Relates the processor's clock, which threads stamp their logs with, to CLOCK_MONOTONIC."""

import time

from brstack.engines.software.backend import read_ticks


class Clock:
    def __init__(self) -> None:
        self._first = self._pair()
        # In nanoseconds, as of the last reading.
        self.tick_length = 0.0

    def reading(self) -> tuple[int, int, float]:
        """The ticks, the time, and nanoseconds per tick."""
        ticks, now = self._pair()
        self.tick_length = (now - self._first[1]) / (ticks - self._first[0])
        return ticks, now, self.tick_length

    def time_of(self, ticks: int) -> int:
        ticks_now, now, scale = self.reading()
        return now - int(max(ticks_now - ticks, 0) * scale)

    def _pair(self) -> tuple[int, int]:
        while True:
            before = time.monotonic_ns()
            ticks = read_ticks()
            now = time.monotonic_ns()
            if now - before < 20_000:  # not preempted in between
                return ticks, now

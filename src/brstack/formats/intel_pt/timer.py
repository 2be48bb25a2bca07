# cython: boundscheck=False
"""Works out the time, in perf's nanoseconds, from one buffer's timing packets.

TSC gives the time-stamp counter. MTC marks periods of the slower crystal clock, which TMA aligns
with the TSC. CYC counts the core's cycles in between, and CBR gives their length.
"""

import cython
from cython.cimports.libc.stdint import int64_t, uint64_t

from brstack.formats.intel_pt.settings import Settings, TscConversion


class Timer:
    """The time that a buffer's packets have reached. It never goes back, and without a clock is 0.

    The walker adds each CYC packet to `elapsed` itself, and pauses when that reaches `allowed`.
    """

    def __init__(self, settings: Settings) -> None:
        self.multiplier, self.shift, self.zero = settings.clock or TscConversion(0, 0, 0)
        self.tick = settings.clock.tick if settings.clock else 0
        self.crystal_tick = settings.crystal_ratio * self.tick
        self.base_ratio, self.mtc_shift = settings.base_ratio, settings.mtc_shift
        self.reference, self.tsc_time, self.floor, self.mtc, self.mtc_mask = 0, 0, 0, 0, 0
        self.elapsed, self.mtc_elapsed, self.cycle_length = 0.0, 0.0, 0.0
        self.set_deadline(0)

    def now(self) -> uint64_t:
        elapsed: int64_t = cython.cast(int64_t, min(max(self.elapsed, 0.0), 1e18))
        return max(self.floor, self.tsc_time + elapsed)

    def set_deadline(self, time: uint64_t) -> None:
        self.deadline = time
        self.allowed = time - self.tsc_time if time > self.tsc_time else 0

    def on_tsc(self, payload: uint64_t) -> None:
        """A packet has the counter's low 56 bits. The whole is the value nearest the reference."""
        tsc: uint64_t = payload
        if self.reference >> 55:
            tsc = self.reference + (cython.cast(int64_t, payload - self.reference << 8) >> 8)
        whole: uint64_t = tsc >> self.shift
        rest: uint64_t = tsc - (whole << self.shift)
        self.floor = self.now()
        self.tsc_time = self.zero + whole * self.multiplier + (rest * self.multiplier >> self.shift)
        self.elapsed, self.mtc_mask = 0.0, 0
        self.set_deadline(self.deadline)

    def on_tma(self, payload: uint64_t) -> None:
        """Says how long before the TSC packet the latest MTC period began."""
        crystal: uint64_t = payload & 0xFFFF
        self.mtc = crystal >> self.mtc_shift
        self.mtc_mask = 0xFFFF >> self.mtc_shift & 0xFF if self.crystal_tick else 0
        into_period: uint64_t = crystal - (self.mtc << self.mtc_shift)
        self.mtc_elapsed = -(into_period * self.crystal_tick + (payload >> 24 & 0x1FF) * self.tick)

    def on_cbr(self, payload: uint64_t) -> None:
        if payload & 0xFF:
            self.cycle_length = self.base_ratio / (payload & 0xFF) * self.tick

    def on_mtc(self, payload: uint64_t) -> None:
        if self.mtc_mask:
            # A payload that repeats the last one has gone all the way round.
            periods: uint64_t = (payload - self.mtc - 1 & self.mtc_mask) + 1
            self.floor = self.now()
            self.mtc_elapsed += (periods << self.mtc_shift) * self.crystal_tick
            self.elapsed, self.mtc, self.mtc_mask = self.mtc_elapsed, payload, 0xFF

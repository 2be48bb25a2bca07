"""Decides how long bursts last, and how many samples each may leave in the recording.

A burst starts at a random point of a thread's processor time, so it stands for that time and not
for a number of branches. It leaves samples in proportion to how fast the code there branches.
"""

import math
import random
from typing import NamedTuple

_ENTRIES_PER_BURST = 6_200
# How far the output so far may stray from that, before the period is forced to follow.
_TOLERANCE = 0.13
# Bursts of code that is slow to warm up last longer, and so do those of code that seldom branches.
_SHORTEST_NS, _USUAL_NS, _LONGEST_NS = 80_000, 160_000, 640_000
_MOST_COLDNESS = 2.2
EARLY_SHARE = 0.25
# The processor's caches and predictors are cold, which slows large code more than small. Code that
# sped up after the early part would have gone on to speed up by about this power of as much again.
_FURTHER_WARMING = 0.6
_SPEED_UPS = 0.7, 5.0
# A burst takes more samples than the average one needs, since it may turn out to need more.
SURPLUS = 1.5
_GUESSED_BRANCHES_PER_NS = 0.3


class Plan(NamedTuple):
    nanoseconds: int
    period: int


class Pace(NamedTuple):
    branches: int
    nanoseconds: float


class Ration:
    def __init__(self, interval: int, depth: int) -> None:
        self._interval, self._depth = interval, depth
        # Sums over all the bursts so far, and a guess that counts for a small one.
        self.time = interval // 8
        self._branches = self.time * _GUESSED_BRANCHES_PER_NS
        self._speed_ups = self.time * 1.5
        self._entries = _ENTRIES_PER_BURST / 8

    def plan(self, weight: int) -> Plan:
        """For a burst that stands for `weight` nanoseconds."""
        coldness = min(max(self._speed_ups / self.time, 1), _MOST_COLDNESS)
        surplus = SURPLUS * coldness
        period_per_ns = self.period() / weight / surplus
        length = max(_USUAL_NS * coldness * min(2 * weight / self._interval, 1), _SHORTEST_NS)
        length = max(length, min(self._depth / SURPLUS / period_per_ns, _LONGEST_NS))
        return Plan(int(length), max(round(period_per_ns * length), self._depth))

    def allow(self, weight: int, early: Pace, late: Pace) -> int:
        """Takes a burst that has ended, and says how many samples it may keep."""
        speed_up = self._speed_ups / self.time
        if late.nanoseconds > early.nanoseconds / 2:
            rate = late.branches / late.nanoseconds
            if early.branches:
                speed_up = rate * early.nanoseconds / early.branches
                speed_up = min(max(speed_up, _SPEED_UPS[0]), _SPEED_UPS[1])
        else:  # it was cut short
            branches, nanoseconds = map(sum, zip(early, late, strict=True))
            rate = branches / max(nanoseconds, 1000) * speed_up
        branches = weight * rate * speed_up**_FURTHER_WARMING
        self.time += weight
        self._branches += branches
        self._speed_ups += weight * speed_up
        return int(branches / self.period() + random.random())

    def note_kept(self, samples: int) -> None:
        self._entries += samples * self._depth

    def period(self) -> float:
        """The branches that a sample stands for. It changes slowly, or quick code would lose."""
        wanted = _ENTRIES_PER_BURST * self.time / self._interval
        excess = self._entries / wanted - 1
        pressure = math.copysign(max(abs(excess) - _TOLERANCE, 0), excess)
        return max(self._branches / wanted * self._depth * math.exp(min(20 * pressure, 2)), 1)

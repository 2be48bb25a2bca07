"""Decides how long bursts last, and how many samples each may leave in the recording.

A burst starts at a random point of a thread's processor time, so it stands for that time and not
for a number of branches. It leaves samples in proportion to how fast the code there branches.
"""

import random
from typing import NamedTuple

# A burst that stands for little time is short, and one of code that seldom branches is long.
_SHORTEST_NS, _USUAL_NS, _LONGEST_NS = 80_000, 160_000, 600_000
# Code that is slow to warm up gets up to so many times the usual length.
_MOST_COLDNESS = 1.9
EARLY_SHARE = 0.25
# The processor's caches and predictors are cold, which slows large code more than small. Code that
# sped up after the early part would have gone on to speed up by about this power of as much again.
_FURTHER_WARMING = 0.6
_SPEED_UPS = 0.7, 5.0
# No processor takes so many branches a nanosecond.
_FASTEST = 10
# A burst takes more samples than it should need, since that is known only when it ends.
SURPLUS = 1.5

# Tools count all samples alike, so each should stand for as many branches; yet the output must stay
# near this, whatever the program goes on to do.
_ENTRIES_PER_BURST = 11_000
# So the period expects a while of ordinary code, within a factor of what it has seen so far,
_EXPECTED_NS = 4_000_000_000
_ORDINARY_BRANCHES_PER_NS = 0.45
_MOST_SURPRISE = 1.6
# and is pressed to follow the output only once that strays this far.
_TOLERATED = 0.92, 1.13
_PRESSURE = 7


class Plan(NamedTuple):
    nanoseconds: int
    period: int


class Pace(NamedTuple):
    branches: int
    nanoseconds: float


class BurstController:
    def __init__(self, interval: int, depth: int) -> None:
        self._interval, self._depth = interval, depth
        self._entries_per_ns = _ENTRIES_PER_BURST / interval
        # Sums over all the bursts so far, after a guess that counts for a small one.
        self._time = interval // 8
        self._branches = self._time * _ORDINARY_BRANCHES_PER_NS
        self._speed_ups = self._time * 1.5
        self._entries = self._time * self._entries_per_ns

    def plan(self, weight: int) -> Plan:
        """For a burst that stands for `weight` nanoseconds."""
        coldness = _within(self._speed_ups / self._time, 1, _MOST_COLDNESS)
        period_per_ns = self.period() / weight / coldness
        usual = _USUAL_NS * coldness
        length = _within(usual * 2 * weight / self._interval, _SHORTEST_NS, usual)
        length = _within(self._depth / period_per_ns, length, _LONGEST_NS)
        return Plan(int(length), max(round(period_per_ns * length / SURPLUS), self._depth))

    def allow(self, weight: int, early: Pace, late: Pace) -> int:
        """Takes a burst that has ended, and says how many samples it may keep."""
        speed_up = self._speed_ups / self._time
        if early.branches and late.nanoseconds > early.nanoseconds / 2:
            rate = late.branches / late.nanoseconds
            speed_up = _within(rate * early.nanoseconds / early.branches, *_SPEED_UPS)
        else:
            rate = (early.branches + late.branches) / max(
                early.nanoseconds + late.nanoseconds, 1000
            )
        branches = weight * min(rate, _FASTEST) * speed_up**_FURTHER_WARMING
        self._time += weight
        self._branches += branches
        self._speed_ups += weight * speed_up
        return int(branches / self.period() + random.random())

    def note_kept(self, samples: int) -> None:
        self._entries += samples * self._depth

    def period(self) -> float:
        """The branches that a sample stands for."""
        seen = self._branches / self._time
        expected = _within(_ORDINARY_BRANCHES_PER_NS, seen / _MOST_SURPRISE, seen * _MOST_SURPRISE)
        time = self._time + _EXPECTED_NS
        rate = (self._branches + expected * _EXPECTED_NS) / time
        output = (self._entries / self._entries_per_ns + _EXPECTED_NS) / time
        pressure = _within((output / _within(output, *_TOLERATED)) ** _PRESSURE, 0.5, 4)
        return max(rate / self._entries_per_ns * self._depth * pressure, 1)


def _within(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)

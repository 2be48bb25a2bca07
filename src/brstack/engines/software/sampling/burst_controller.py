"""Decides when bursts start, and how densely each is sampled.

Bursts start at random moments of the threads' processor time, and all have one budget. So each
branch is as likely as any other to fall in one, and a branch in a burst stands for as many as the
time between bursts is longer than a burst. Samples are spaced so that each stands for one period.
"""

import random
from typing import NamedTuple

# A burst's length, in time in the cache outside system calls. Stops gather at wake-ups, and the
# processor's caches start cold, so the first part is not sampled.
WARM_UP_NS, SAMPLED_NS = 250_000, 750_000
# Code takes about so many times as long in the cache, and the kernel's work no longer than alone.
SLOWDOWN = 2

# A launched command gets so many more bursts, half of them within so much of its processor time:
# for programs of some milliseconds, and for those of some seconds.
_EXTRA_BURSTS = (30, 20_000_000), (400, 2_000_000_000)
# A burst that follows so many signals, forks and execs costs about twice what a plain one does.
_EVENTS_PER_BURST = 4

_ENTRIES_PER_BURST = 11_000
# Tools count all samples alike, so the period must change slowly. It is set as if so much time at
# a usual rate of branches were still to come, within a factor of the rate so far.
_EXPECTED_NS, _USUAL_BRANCHES_PER_NS, _MOST_SURPRISE = 4_000_000_000, 0.5, 1.5


class Times(NamedTuple):
    """A burst's nanoseconds. It is charged for its own code, and a set time for each event."""

    charged: float
    user: float
    kernel: float


class BurstController:
    def __init__(self, frequency: int, depth: int, is_launched: bool) -> None:
        self._per_ns = frequency / 1e9
        self._samples_per_ns = self._per_ns * _ENTRIES_PER_BURST / depth
        self._extra = _EXTRA_BURSTS if is_launched else ()
        # What the bursts so far have stood for, after a guess that counts for a millisecond.
        self._time = 1_000_000.0
        self._branches = self._time * _USUAL_BRANCHES_PER_NS
        self._bursts, self._events = 1, 0

    def next_interval(self) -> int:
        """Uneven, so as to keep in step with no cycle of the program's."""
        extra = sum(count * half / (half + self._time) ** 2 for count, half in self._extra)
        costliness = 1 + self._events / self._bursts / _EVENTS_PER_BURST
        return int(random.uniform(0.5, 1.5) * costliness / (self._per_ns + extra))

    def period(self) -> int:
        """The branches that a sample stands for."""
        seen = self._branches / self._time
        expected = min(max(_USUAL_BRANCHES_PER_NS, seen / _MOST_SURPRISE), seen * _MOST_SURPRISE)
        rate = (self._branches + expected * _EXPECTED_NS) / (self._time + _EXPECTED_NS)
        return max(round(rate / self._samples_per_ns), 1)

    def start(self, interval: float) -> float:
        """Takes the time that a new burst stands for. Returns what each of its branches does."""
        self._time += interval
        self._bursts += 1
        return 1 + interval * SLOWDOWN / SAMPLED_NS

    def finish(self, branches: float, times: Times, events: int) -> float:
        """Takes the branches that a burst's samples stand for. Returns the share of them to keep.

        It was planned to cover its charged time, and has covered its user and kernel time instead.
        """
        covered = times.user / SLOWDOWN + times.kernel
        share = min(times.charged / SLOWDOWN / covered, 1) if covered > 0 else 0
        self._branches += branches * share
        self._events += events
        return share

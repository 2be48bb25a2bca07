"""Decides when bursts start, and how densely each is sampled.

Bursts start at random moments of the threads' processor time, and all have one budget. So each
branch is as likely as any other to fall in one, and a branch in a burst stands for as many as the
time between bursts is longer than a burst. Samples are spaced so that each stands for one period.
"""

import math
import random
from typing import NamedTuple

from brstack.model.description import POOR_SHARE

# A burst's length, in time in the cache outside system calls. Stops gather at wake-ups, and the
# processor's caches start cold, so the first part is not sampled.
WARM_UP_NS, SAMPLED_NS = 250_000, 750_000
# Code takes about so many times as long in the cache, and the kernel's work no longer than alone.
SLOWDOWN = 2

# A launched command starts with a burst so long that a short one never leaves the cache.
OPENING_NS = 50_000_000
# It then gets so many more bursts, half of them within so much of its processor time,
_EXTRA_BURSTS, _EXTRA_HALF_NS = 400, 2_000_000_000
# and they may cost so much in all, unless the sampling error is poor.
_EXTRA_ALLOWANCE_NS = 1_000_000_000

# Unless the user sets their rate, bursts may cost a share of the processor time that is half of the
# sampling error, or at least the first of these. They may cost the second, if fewer would leave too
# few branches to fill the samples.
_LEAST_ALLOWANCE, _ALLOWANCE_FOR_VOLUME = 0.01, 0.02
_MOST_THINNING = 16
# The cost is a running mean over about so many rounds.
_RECENT_ROUNDS = 16

_ENTRIES_PER_BURST = 11_000
# Tools count all samples alike, so the period must change slowly. It is set as if so much time at
# a usual rate of branches were still to come, within a factor of the rate so far.
_EXPECTED_NS, _USUAL_BRANCHES_PER_NS, _MOST_SURPRISE = 4_000_000_000, 0.5, 1.5


class Times(NamedTuple):
    """A burst's nanoseconds. It is charged for its own code, and a set time for each event."""

    charged: float
    user: float
    kernel: float

    @property
    def native(self) -> float:
        """About how long it would have taken outside the cache."""
        return self.user / SLOWDOWN + self.kernel


def prime_spacing(branches: float) -> int:
    """At most so many, if that is 1 or more. Samples a prime apart are in step with no loop."""
    for number in range(int(branches), 1, -1):
        if all(number % factor for factor in range(2, math.isqrt(number) + 1)):
            return number
    return 1


class BurstController:
    """Sets the time between bursts, and the weight of their branches."""

    def __init__(self, frequency: int, depth: int, is_launched: bool, may_thin: bool) -> None:
        self._may_thin = may_thin
        self._per_ns = frequency / 1e9
        self._samples_per_ns = self._per_ns * _ENTRIES_PER_BURST / depth
        self._extra = _EXTRA_BURSTS if is_launched else 0
        # What the bursts so far have stood for, after a guess that counts for a millisecond.
        self._time = 1_000_000.0
        self._branches = self._time * _USUAL_BRANCHES_PER_NS
        self._rounds = 0
        # Of a recent round.
        self._cost = self._bursts = 0.0
        # Of a recent burst: the share of its samples that was kept, and its sampled branches.
        self.usual_share = 1.0
        self._length = float(_MOST_THINNING * _ENTRIES_PER_BURST)

    def end_round(self, bursts: int, recorder_ns: int) -> None:
        """Takes the number of bursts that a round started, and the recorder's own time in it."""
        cost = recorder_ns + bursts * (WARM_UP_NS + SAMPLED_NS) * (1 - 1 / SLOWDOWN)
        self._rounds = min(self._rounds + 1, _RECENT_ROUNDS)
        self._cost += (cost - self._cost) / self._rounds
        self._bursts += (bursts - self._bursts) / self._rounds

    def next_interval(self, error: float) -> int:
        """Takes the sampling error so far. Uneven, so as to be in step with no program's cycle."""
        extra = self._extra * _EXTRA_HALF_NS / (_EXTRA_HALF_NS + self._time) ** 2
        rate = self._per_ns + extra
        if self._may_thin and self._cost:
            allowance = (
                max(error / 2, _LEAST_ALLOWANCE) + extra * _EXTRA_ALLOWANCE_NS / _EXTRA_BURSTS
            )
            price = self._cost / max(self._bursts, 1)
            filling = self._per_ns * _ENTRIES_PER_BURST / max(self._length, 1)
            affordable = max(allowance / price, min(filling, _ALLOWANCE_FOR_VOLUME / price))
            least = max(rate / _MOST_THINNING, extra * (error > POOR_SHARE))
            rate = min(max(affordable, least), rate)
        return int(random.uniform(0.5, 1.5) / rate)

    def period(self) -> int:
        """The branches that a sample stands for."""
        seen = self._branches / self._time
        expected = min(max(_USUAL_BRANCHES_PER_NS, seen / _MOST_SURPRISE), seen * _MOST_SURPRISE)
        rate = (self._branches + expected * _EXPECTED_NS) / (self._time + _EXPECTED_NS)
        return max(round(rate / self._samples_per_ns), 1)

    def start(self, interval: float) -> float:
        """Takes the time that a new burst stands for. Returns what each of its branches does."""
        self._time += interval
        return 1 + interval * SLOWDOWN / SAMPLED_NS

    def finish(self, branches: float, weight: float, times: Times) -> float:
        """Takes the branches that a burst's samples stand for. Returns the share of them to keep.

        It was planned to cover its charged time, and has covered its user and kernel time instead.
        That matters only to the branches that it stands for besides its own.
        """
        others = min(times.charged / SLOWDOWN / times.native, 1) if times.native > 0 else 0
        share = (1 + (weight - 1) * others) / weight
        self._time += times.native
        if weight > 1:
            self.usual_share += (share - self.usual_share) / _RECENT_ROUNDS
            self._length += (branches / weight - self._length) / _RECENT_ROUNDS
        self._branches += branches * share
        return share

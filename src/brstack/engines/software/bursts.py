"""Burst mode: threads run natively, and now and then spend a moment in the cache.

A burst starts at a random point of a thread's processor time, and lasts for a fixed share of the
time that it stands for. So code that branches quickly logs more, as it should. Within a burst
the thread samples as in exact mode, at a period that keeps the output near a steady rate.
"""

import math
import random
import time
from contextlib import suppress

from brstack.engines.software import inject, obstacles
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.cache import Cache
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.clock import Clock
from brstack.engines.software.control import Control
from brstack.engines.software.meter import Meters
from brstack.engines.software.obstacles import Unrecordable
from brstack.engines.software.output import Output
from brstack.engines.software.ptrace import Registers
from brstack.engines.software.task import Release, Space, Task
from brstack.engines.software.thread_log import LogSource, SampledLog, Sampling, ThreadLog

# The processor's caches and predictors are cold at first, and some code suffers more from that
# than other code does: so the first part of a burst is thrown away.
_WARM_UP_NS = 70_000
_BURST_NS = 100_000
_ENTRIES_PER_BURST = 10_200
_CLUMP_ENTRIES = 256
# How far the output so far may stray from that, before the period is forced to follow.
_TOLERANCE = 0.13
# A young recording starts bursts more often, so that a short program has some.
_SHORTEST_INTERVAL_NS = 600_000
_YOUNG_NS = 40_000_000
_LONGEST_STEP_NS = 30_000
_LONGEST_STAY_NS = 50_000_000
_GUESSED_BRANCHES_PER_NS = 0.2

# A thread waits for a missing block only while the time that such waits have taken is small.
_FIRST_WAITS_NS = 60_000_000
_WAITING_SHARE = 0.003
_ROUND_TRIP_NS = 5_000
# Meanwhile the supervisor translates ahead, while the program runs.
# It does one batch for so much of the program's time.
_EXPLORING_NS = 1_000_000
_MOST_BATCHES = 30
_BLOCKS_AT_ONCE = 50


class Burst:
    def __init__(self, weight: int) -> None:
        # The processor time that it stands for.
        self.weight = weight
        self.log: ThreadLog | None = None
        self.period = 0
        self.began = 0
        self.after_call = False
        self.is_patient = False


class Bursts:
    is_continuous = False

    def __init__(
        self, sampling: Sampling, frequency: int, clock: Clock, output: Output, control: Control
    ) -> None:
        self._sampling, self._clock = sampling, clock
        self._output, self._control = output, control
        self._interval = 10**9 // frequency
        self._duty = _BURST_NS / self._interval
        self._meters = Meters()
        self._bursts: dict[Task, Burst] = {}
        self._last_active = self._next_tick = 0
        self._patience = float(_FIRST_WAITS_NS)
        # All the bursts so far, and a guess that counts for a small one.
        self._time = self._interval // 8
        self._branches = self._time * self._duty * _GUESSED_BRANCHES_PER_NS
        self._entries = _ENTRIES_PER_BURST / 8

    def add(self, task: Task) -> None:
        if not self._last_active:
            self._last_active, self._next_tick = time.monotonic_ns(), 0
        self._meters.add(task)

    def remove(self, task: Task) -> None:
        self._bursts.pop(task, None)
        self._meters.remove(task)

    def wants(self, task: Task, space: Space, registers: Registers) -> bool:
        burst = self._bursts.get(task)
        if burst is None or registers.restarting:
            return False
        self._inspect(task, space, burst)
        return True

    def begin(self, task: Task, cache: Cache, area: ThreadArea, registers: Registers) -> None:
        burst = self._bursts.setdefault(task, Burst(0))
        task.log = burst.log or self._plan(task, cache, area, burst)
        burst.began, burst.after_call = time.monotonic_ns(), registers.orig_rax >= 0
        area[Slot.PATIENT] = burst.is_patient

    def end(self, task: Task) -> None:
        log, burst = task.log, self._bursts.get(task)
        if burst is None or (log is None and task.stop_wanted):
            return
        del self._bursts[task]
        task.log = None
        if log is None or task.area is None:
            self._meters[task].accounted -= burst.weight
            return
        log.drain()
        log.mark_gap()
        self._time += burst.weight
        self._patience += burst.weight * _WAITING_SHARE
        # A lone system call says that the time went to the kernel, and not to what follows.
        if not burst.after_call or task.area[Slot.CALLS]:
            branches = max(task.area[Slot.FIRST] - task.area[Slot.WARMED_UP_AT], 0)
            self._branches += branches
            self._entries += branches / burst.period * self._sampling.depth
            log.flush()

    def has_waited(self, task: Task, nanoseconds: int) -> None:
        burst = self._bursts.get(task)
        if burst and burst.is_patient and task.area:
            self._patience -= nanoseconds + _ROUND_TRIP_NS
            task.area[Slot.PATIENT] = burst.is_patient = self._patience > 0

    def waiting_since(self, task: Task) -> int:
        return self._meters[task].asleep_since()

    def tick(self, now: int) -> int:
        if now < self._next_tick:
            return self._next_tick
        for task, burst in list(self._bursts.items()):
            if burst.began and task.area:
                if task.area[Slot.LEFT]:
                    self.end(task)
                    if self._time > _YOUNG_NS:
                        self._explore(task, burst.weight // _EXPLORING_NS)
                elif now - burst.began > _LONGEST_STAY_NS:
                    task.area[Slot.STOP] = True
        age = max(self._time, now - self._last_active)
        share = 24 if age < _YOUNG_NS else 4
        interval = min(max(age // share, _SHORTEST_INTERVAL_NS), self._interval)
        self._next_tick = now + int(interval * random.uniform(0.8, 1.2))
        due = []
        for task, meter in self._meters.running(now, interval):
            self._last_active = now
            is_free = task not in self._bursts and task.space and task.space.release is Release.NO
            if is_free and (weight := meter.take_time(interval)):
                due.append(task)
                self._prepare(task, Burst(weight))
        for task in due:
            task.interrupt()
            self._control.expect_more()
        return self._next_tick

    def _prepare(self, task: Task, burst: Burst) -> None:
        """Does what can be done before the thread is stopped, which also warms our own caches."""
        self._bursts[task] = burst
        space, area = task.space, task.area
        if space and space.cache and area:
            with suppress(OSError, Unrecordable):  # these come up again once it has stopped
                self._inspect(task, space, burst)
                burst.log = self._plan(task, space.cache, area, burst)

    def _inspect(self, task: Task, space: Space, burst: Burst) -> None:
        meter = self._meters[task]
        status = meter.status()
        if "shstk" in status.get("x86_Thread_features", ""):
            raise Unrecordable(obstacles.SHADOW_STACK)
        if space.cache and task.area and not space.cache.is_intact(task.area):
            raise Unrecordable(obstacles.TOOK_OUR_MEMORY)
        space.code.check(task.tid, status["VmExe"] + status["VmLib"], meter.faults())
        task.note_name(meter.name, self._output)
        burst.is_patient = self._patience > 0 and not inject.has_own_filter(status)

    def _plan(self, task: Task, cache: Cache, area: ThreadArea, burst: Burst) -> ThreadLog:
        burst.period = period = self._period()
        clump = max(_CLUMP_ENTRIES // self._sampling.depth * burst.weight // self._interval, 1)
        sampling = self._sampling._replace(
            period=period,
            phase=random.randrange(period * clump),
            weight=round(period / self._duty),
            clump=clump,
        )
        log = SampledLog(LogSource(task.ids, cache, area, self._clock, self._output), sampling)
        tick_length = self._clock.reading()[2]
        area[Slot.WARM_BUDGET] = budget = int(burst.weight * self._duty / tick_length)
        area[Slot.BUDGET] = budget + int(_WARM_UP_NS / tick_length) if budget else -1
        area[Slot.LONGEST] = int(_LONGEST_STEP_NS / tick_length)
        area[Slot.STAMP] = area[Slot.CALLS] = 0
        area[Slot.WARMED_UP_AT] = sampling.phase
        return log

    def _period(self) -> int:
        """It must change slowly, or code would lose its share by branching quickly."""
        wanted = _ENTRIES_PER_BURST * self._time / self._interval
        excess = self._entries / wanted - 1
        pressure = math.copysign(max(abs(excess) - _TOLERANCE, 0), excess)
        period = self._branches / wanted * self._sampling.depth * math.exp(min(20 * pressure, 2))
        return max(round(period), self._sampling.depth)

    def _explore(self, task: Task, batches: int) -> None:
        cache = task.space.cache if task.space else None
        for _ in range(min(batches, _MOST_BATCHES)):
            if cache and cache.translator.frontier and cache.find_room():
                cache.translator.explore(_BLOCKS_AT_ONCE)

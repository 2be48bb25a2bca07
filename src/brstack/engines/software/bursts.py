"""Burst mode: threads run natively, and now and then spend a moment in the cache.

A burst starts at a random point of a thread's processor time, and lasts for a fixed share of the
time that it stands for. So code that branches quickly logs more, as it should. Within a burst
the thread samples as in exact mode, at a period that keeps the output near a steady rate.
"""

import os
import random
import time

from brstack.engines.software import inject, obstacles
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.cache import Cache
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.clock import Clock
from brstack.engines.software.control import Control
from brstack.engines.software.meter import Meter, Meters
from brstack.engines.software.obstacles import Unrecordable
from brstack.engines.software.output import Output
from brstack.engines.software.ptrace import Registers
from brstack.engines.software.task import Release, Space, Task
from brstack.engines.software.thread_log import LogSource, SampledLog, Sampling

_BURST_NS = int(os.environ.get("B_NS", 100_000))
_ENTRIES_PER_BURST = 3200
# A young recording starts bursts more often, so that a short program has some.
_SHORTEST_INTERVAL_NS = 500_000
_LONGEST_STEP_NS = 30_000
_LONGEST_STAY_NS = 50_000_000
_GUESSED_BRANCHES_PER_NS = 0.3

# A thread waits for a missing block only while the time that such waits have taken is small.
_WAIT_NS = 15_000
_FIRST_WAITS_NS = int(os.environ.get("B_FIRST", 30_000_000))
_WAITING_SHARE = float(os.environ.get("B_SHARE", 0.004))
_BLOCKS_AHEAD = int(os.environ.get("B_AHEAD", 4))
_BLOCKS_AHEAD_AT_LEISURE = 100


class Burst:
    def __init__(self, weight: int) -> None:
        # The processor time that it stands for.
        self.weight = weight
        self.began = 0
        self.phase = 0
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
        self._duty = min(_BURST_NS / self._interval, 0.25)
        self._meters = Meters()
        self._bursts: dict[Task, Burst] = {}
        self._began = self._next_tick = 0
        self._patience = float(_FIRST_WAITS_NS)
        # All the bursts so far, and a guess that counts for one more.
        self._time = self._interval
        self._branches = self._interval * self._duty * _GUESSED_BRANCHES_PER_NS

    def add(self, task: Task) -> None:
        if not self._began:
            self._began, self._next_tick = time.monotonic_ns(), 0
        self._meters.add(task)

    def remove(self, task: Task) -> None:
        self._bursts.pop(task, None)
        self._meters.remove(task)

    def wants(self, task: Task, space: Space, registers: Registers) -> bool:
        burst = self._bursts.get(task)
        if burst is None or registers.restarting:
            return False
        meter = self._meters[task]
        status = meter.status()
        if "shstk" in status.get("x86_Thread_features", ""):
            raise Unrecordable(obstacles.SHADOW_STACK)
        if space.cache and task.area and not space.cache.is_intact(task.area):
            raise Unrecordable(obstacles.TOOK_OUR_MEMORY)
        space.code.check(task.tid, status["VmExe"] + status["VmLib"], meter.faults())
        task.note_name(meter.name, self._output)
        burst.is_patient = self._patience > 0 and not inject.has_own_filter(status)
        return True

    def begin(self, task: Task, cache: Cache, area: ThreadArea, registers: Registers) -> None:
        burst = self._bursts.setdefault(task, Burst(0))
        samples = _ENTRIES_PER_BURST / self._sampling.depth * self._time / self._interval
        period = max(round(self._branches / samples), self._sampling.depth)
        burst.phase, burst.after_call = random.randrange(period), registers.orig_rax >= 0
        sampling = self._sampling._replace(
            period=period, phase=burst.phase, weight=round(period / self._duty)
        )
        task.log = SampledLog(LogSource(task.ids, cache, area, self._clock, self._output), sampling)
        _, burst.began, tick_length = self._clock.reading()
        area[Slot.BUDGET] = int(burst.weight * self._duty / tick_length) - 1
        area[Slot.LONGEST] = int(_LONGEST_STEP_NS / tick_length)
        area[Slot.PATIENT] = burst.is_patient
        area[Slot.STAMP] = area[Slot.CALLS] = 0

    def end(self, task: Task) -> None:
        burst, log, task.log = self._bursts.pop(task, None), task.log, None
        if burst is None:
            return
        if log is None or task.area is None:
            self._meters[task].accounted -= burst.weight
            return
        log.drain()
        log.mark_gap()
        self._time += burst.weight
        self._patience += burst.weight * _WAITING_SHARE
        # A lone system call says that the time went to the kernel, and not to what follows.
        if not burst.after_call or task.area[Slot.CALLS]:
            self._branches += log.reader.position - burst.phase
            log.flush()

    def blocks_ahead(self, task: Task) -> int:
        burst = self._bursts.get(task)
        if burst is None or task.area is None or (burst.began and not burst.is_patient):
            return _BLOCKS_AHEAD_AT_LEISURE
        if burst.began:
            self._patience -= _WAIT_NS
            if self._patience <= 0:
                task.area[Slot.PATIENT] = burst.is_patient = False
        return _BLOCKS_AHEAD

    def waiting_since(self, task: Task) -> int:
        return self._meters[task].asleep_since()

    def tick(self, now: int) -> int:
        if now < self._next_tick:
            return self._next_tick
        for task, burst in list(self._bursts.items()):
            if burst.began and task.area:
                if task.area[Slot.LEFT]:
                    self.end(task)
                elif now - burst.began > _LONGEST_STAY_NS:
                    task.area[Slot.STOP] = True
        interval = min(max((now - self._began) // 8, _SHORTEST_INTERVAL_NS), self._interval)
        for task, meter in self._meters.running(now, interval):
            if task not in self._bursts and task.space and task.space.release is Release.NO:
                self._start(task, meter, interval)
        self._next_tick = now + int(interval * random.uniform(0.5, 1.5))
        return self._next_tick

    def _start(self, task: Task, meter: Meter, interval: int) -> None:
        if weight := meter.take_time(interval):
            self._bursts[task] = Burst(weight)
            task.interrupt()
            self._control.expect_more()

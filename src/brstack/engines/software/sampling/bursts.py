"""Burst mode: exact mode, switched on for one thread at a time, and for a millisecond of its work.

A burst runs on through sleeps, signals, forks and execs, and waits for code to be translated, so
where it began and what was in the cache do not decide what it sees.
"""

import random
import time

from brstack.engines import procfs
from brstack.engines.software.backend import Registers
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.cache.view import CacheView
from brstack.engines.software.output import Output
from brstack.engines.software.sampling.burst_controller import (
    SAMPLED_NS,
    WARM_UP_NS,
    BurstController,
)
from brstack.engines.software.sampling.clock import Clock
from brstack.engines.software.sampling.inspection import inspect
from brstack.engines.software.sampling.thread_log import NEVER, BurstLog, LogSource, Sampling
from brstack.engines.software.tracing import images
from brstack.engines.software.tracing.syscall_restart import Harm
from brstack.engines.software.tracing.task import Space, Task

# A step between two services that takes longer than this was preempted.
_LONGEST_STEP_NS = 100_000
# A signal, a fork or an exec uses up so much of a burst, or a loop of them would stretch it far.
_EVENT_NS = 100_000
# A traced thread cannot be debugged, so a burst does not last out a long sleep.
_LONGEST_STAY_NS = 100_000_000
# How often to look for the requests of a thread that may not wake us.
_POLL_NS = 100_000


class Burst:
    """One thread's part of it. `weight` is how many branches each of its branches stands for."""

    def __init__(self, weight: float, left_ns: float) -> None:
        self.weight, self.left_ns = weight, left_ns
        self.began = time.monotonic_ns()
        self.is_inspected = self.is_filtered = False
        self.log: BurstLog | None = None
        self.events = self.cpu_time = self.period = 0


class Bursts:
    is_continuous = False

    def __init__(
        self, sampling: Sampling, controller: BurstController, clock: Clock, output: Output
    ) -> None:
        self._sampling, self._controller = sampling, controller
        self._clock, self._output = clock, output
        self._bursts: dict[Task, Burst] = {}

    def start(self, task: Task, interval: float) -> None:
        """For a thread that is about to stop, and stands for so much processor time."""
        self._bursts[task] = Burst(self._controller.start(interval), WARM_UP_NS + SAMPLED_NS)

    def start_with_program(self, task: Task) -> None:
        """No burst can begin before a program does, so this one stands in for those."""
        self._bursts[task] = Burst(self._controller.start(0), SAMPLED_NS)

    def follow(self, parent: Task, child: Task) -> None:
        burst = self._bursts.get(parent)
        # A debugger may be about to trace its child.
        if burst and (child.pid == parent.pid or not images.links_of(parent.tid).ptrace):
            self._bursts[child] = Burst(burst.weight, self._left(parent, burst))
            self.note_event(parent)

    def note_event(self, task: Task) -> None:
        if (burst := self._bursts.get(task)) and burst.log and task.area:
            burst.events += 1
            task.area[Slot.BUDGET] -= int(_EVENT_NS / self._clock.tick_length)

    def cut_short(self, task: Task) -> None:
        if burst := self._bursts.get(task):
            burst.began = 0

    def wants(self, task: Task, space: Space, registers: Registers) -> bool:
        burst = self._bursts.get(task)
        if burst is None or not burst.began or self._left(task, burst) <= 0:
            return False
        if not burst.is_inspected:
            burst.is_inspected, burst.is_filtered = True, inspect(task, space)
        return True

    def begin(self, task: Task, view: CacheView, area: ThreadArea, registers: Registers) -> None:
        burst = self._bursts.setdefault(task, Burst(1, 0))
        if task.log:
            return
        burst.period = self._controller.period()
        spacing = max(round(burst.period / burst.weight), 1)
        sampling = self._sampling._replace(period=spacing, phase=random.randrange(spacing))
        source = LogSource(task.ids, view, area, self._clock, self._output)
        task.log = burst.log = BurstLog(source, sampling, burst.period)
        tick = self._clock.reading()[2]
        area[Slot.BUDGET], area[Slot.LATE_BUDGET] = (
            int(burst.left_ns / tick),
            int(SAMPLED_NS / tick),
        )
        area[Slot.LONGEST] = int(_LONGEST_STEP_NS / tick)
        area[Slot.STAMP] = area[Slot.SPUN] = 0
        area[Slot.MAY_CALL] = not burst.is_filtered
        burst.cpu_time = procfs.schedule(task.tid)[0]

    def end(self, task: Task) -> None:
        burst = self._bursts.get(task)
        if not (burst and burst.log and task.area):
            return
        user = burst.left_ns - self._left(task, burst) - burst.events * _EVENT_NS
        spun = task.area[Slot.SPUN] * self._clock.tick_length
        kernel = max(procfs.schedule(task.tid)[0] - burst.cpu_time - user - spun, 0)
        branches = burst.log.samples * burst.period
        burst.log.keep(self._controller.finish(branches, user, kernel, burst.events))
        burst.log, burst.left_ns = None, 0

    def remove(self, task: Task) -> None:
        self._bursts.pop(task, None)

    def tick(self, now: int) -> int:
        soonest = NEVER
        for task, burst in self._bursts.items():
            if burst.began and now - burst.began > _LONGEST_STAY_NS and task.inside:
                burst.began = 0
                self._send_home(task)
            if burst.is_filtered:
                soonest = min(soonest, now + _POLL_NS * (1 if burst.began else 20))
        return soonest

    def _send_home(self, task: Task) -> None:
        """A thread that cannot be woken without harm ends its burst when it wakes."""
        assert task.area
        if task.harm_of_stop() <= Harm.WAKES:
            task.interrupt()
        else:
            task.area[Slot.BUDGET] = 0

    def _left(self, task: Task, burst: Burst) -> float:
        """The program can write to its slots."""
        if burst.log and task.area:
            return min(task.area.signed(Slot.BUDGET) * self._clock.tick_length, burst.left_ns)
        return burst.left_ns

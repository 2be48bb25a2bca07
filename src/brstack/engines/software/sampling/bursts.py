"""Burst mode: exact mode, switched on for one thread at a time, and for a millisecond of its work.

A burst runs on through sleeps, signals, forks and execs, and waits for code to be translated, so
where it began and what was in the cache do not decide what it sees.
"""

import random
import time
from contextlib import suppress

from brstack.engines.common import procfs
from brstack.engines.common.output import Output
from brstack.engines.software.backend import Registers
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.cache.view import CacheView
from brstack.engines.software.sampling import ignored_signals, page_faults
from brstack.engines.software.sampling.burst_controller import (
    OPENING_NS,
    SAMPLED_NS,
    WARM_UP_NS,
    BurstController,
    Times,
    prime_spacing,
)
from brstack.engines.software.sampling.clock import Clock
from brstack.engines.software.sampling.inspection import inspect
from brstack.engines.software.sampling.thread_log import NEVER, BurstLog, LogSource, Sampling
from brstack.engines.software.tracing import images
from brstack.engines.software.tracing.syscall_restart import Harm
from brstack.engines.software.tracing.task import Task, TracedSpace

# A step between two services that takes longer than this was preempted.
_LONGEST_STEP_NS = 100_000
# A signal, a fork or an exec uses up so much of a burst, or a loop of them would stretch it far.
_EVENT_NS = 100_000
# To give back less of a budget than this is not worth another request.
_LEAST_REFUND_NS = SAMPLED_NS / 20
# A traced thread cannot be debugged, so a burst ends once its thread has slept so long.
_LONGEST_SLEEP_NS = 100_000_000
# How often to look for the requests of a thread that may not wake us.
_POLL_NS = 100_000
_SLEEPY = "its threads sleep long, and work little between; use -c N"


class Burst:
    """One thread's part of it. `weight` is how many branches each of its branches stands for."""

    def __init__(
        self, weight: float, left_ns: float, interval: float = 0, is_opening: bool = False
    ) -> None:
        self.weight, self.left_ns, self.interval = weight, left_ns, interval
        # A launched command's first burst stands only for itself, and needs no warming up.
        self.is_opening = is_opening
        # The thread's latest stamp, and when it was first seen.
        self.stamp, self.stamped = 0, time.monotonic_ns()
        self.is_over = self.is_inspected = self.is_filtered = False
        self.log: BurstLog | None = None
        self.events = self.cpu_time = 0
        # The budget that it has been given back, and the part of its latest that was sampled.
        self.refunded_ns, self.sampled_share = 0.0, 1.0


class Bursts:
    """The default mode: keeps the budget and the samples of each thread that is in a burst."""

    is_continuous = False

    def __init__(
        self, sampling: Sampling, controller: BurstController, clock: Clock, output: Output
    ) -> None:
        self._sampling, self._controller = sampling, controller
        self._clock, self._output = clock, output
        self._bursts: dict[Task, Burst] = {}

    def start(self, task: Task, interval: float) -> None:
        """For a thread that is about to stop, and stands for so much processor time."""
        weight = self._controller.start(interval)
        self._bursts[task] = Burst(weight, WARM_UP_NS + SAMPLED_NS, interval)
        self._output.meter.add_time(interval)

    def start_with_program(self, task: Task) -> None:
        self._bursts[task] = Burst(1, OPENING_NS, is_opening=True)

    def follow(self, parent: Task, child: Task) -> None:
        burst = self._bursts.get(parent)
        # A debugger may be about to trace its child.
        if burst and (child.pid == parent.pid or not images.links_of(parent.tid).ptrace):
            left = self._left(parent, burst)
            if burst.is_opening and child.tid != parent.tid and burst.log and parent.area:
                left /= 2  # or a whole build would run in the cache
                parent.area[Slot.BUDGET] = int(left / self._clock.tick_length)
                burst.left_ns -= left
            self._bursts[child] = Burst(burst.weight, left, is_opening=burst.is_opening)
            self.note_event(parent)

    def note_event(self, task: Task) -> None:
        if (burst := self._bursts.get(task)) and burst.log and task.area:
            burst.events += 1
            task.area[Slot.BUDGET] -= int(_EVENT_NS / self._clock.tick_length)
            # The burst may have begun before its process had threads, or ignored the signal.
            with suppress(OSError):
                if task.tid == task.pid and ignored_signals.ignores_timers(procfs.stat(*task.ids)):
                    self._end_early(task, burst, ignored_signals.TIMERS)

    def cut_short(self, task: Task, reason: str) -> None:
        if (burst := self._bursts.get(task)) and not burst.is_over:
            burst.is_over = True
            unused = min(max(self._left(task, burst), 0) / SAMPLED_NS, 1)
            self._output.meter.add_time(-burst.interval * unused)
            self._output.meter.add_time(burst.interval * unused, reason)

    def wants(self, task: Task, space: TracedSpace) -> bool:
        burst = self._bursts.get(task)
        if burst is None or burst.is_over or self._left(task, burst) <= 0:
            return False
        if not burst.is_inspected:
            # It may have forked between the scheduler's look and its stop.
            if ignored_signals.has_risky_child(*task.ids, procfs.stat(*task.ids)):
                self.cut_short(task, ignored_signals.CHILDREN)
                return False
            burst.is_inspected, burst.is_filtered = True, inspect(task, space)
        return True

    def begin(self, task: Task, view: CacheView, area: ThreadArea, registers: Registers) -> None:
        burst = self._bursts.setdefault(task, Burst(1, 0))
        if task.log:
            return
        period = self._controller.period()
        # Samples that are closer than their depth would show nothing more.
        spacing = prime_spacing(max(period / burst.weight, self._sampling.depth))
        sampling = self._sampling._replace(period=spacing, phase=random.randrange(spacing))
        assert task.space
        source = LogSource(
            task.ids, view, area, self._clock, self._output, task.space.code, registers.sp
        )
        share = 1 if burst.is_opening else self._controller.usual_share
        task.log = burst.log = BurstLog(source, sampling, period, burst.weight, share)
        tick = self._clock.reading()[2]
        area[Slot.BUDGET] = int(burst.left_ns / tick)
        sampled_ns = OPENING_NS if burst.is_opening else SAMPLED_NS
        burst.sampled_share = min(sampled_ns / max(burst.left_ns, 1), 1)
        area[Slot.LATE_BUDGET] = int(sampled_ns / tick)
        area[Slot.LONGEST] = int(_LONGEST_STEP_NS / tick)
        area[Slot.STAMP] = area[Slot.SPUN] = area[Slot.IN_CALLS] = 0
        area[Slot.MAY_CALL] = not burst.is_filtered
        burst.cpu_time = procfs.schedule(task.tid)[0]

    def extend(self, task: Task, space: TracedSpace) -> bool:
        burst = self._bursts.get(task)
        if burst and burst.log and task.area and not burst.is_over:
            with suppress(OSError):
                lost = page_faults.take_time(task.tid, space)
                refund, burst.sampled_share = min(lost, burst.left_ns) * burst.sampled_share, 1
                if refund > _LEAST_REFUND_NS:
                    burst.refunded_ns += refund
                    task.area[Slot.BUDGET] += int(refund / self._clock.tick_length)
                    return True
        return False

    def end(self, task: Task) -> None:
        burst = self._bursts.get(task)
        if not (burst and burst.log and task.area):
            return
        left = self._left(task, burst)
        user = max(burst.left_ns - left - burst.events * _EVENT_NS, 0)
        ours = task.area[Slot.SPUN] * self._clock.tick_length + burst.refunded_ns
        kernel = max(procfs.schedule(task.tid)[0] - burst.cpu_time - user - ours, 0)
        # Sleeping until a block is translated takes kernel time too, which is not the program's.
        kernel = min(kernel, task.area[Slot.IN_CALLS] * self._clock.tick_length)
        times = Times(max(burst.left_ns - left, 0), user, kernel)
        burst.log.keep(self._controller.finish(burst.log.branches, burst.weight, times))
        self._output.meter.add_time(times.native)
        burst.log, burst.left_ns = None, 0

    def remove(self, task: Task) -> None:
        self._bursts.pop(task, None)

    def tick(self, now: int) -> int:
        soonest = NEVER
        for task, burst in self._bursts.items():
            if not burst.is_over and task.inside and task.area:
                if task.area[Slot.STAMP] != burst.stamp:
                    burst.stamp, burst.stamped = task.area[Slot.STAMP], now
                elif now - burst.stamped > _LONGEST_SLEEP_NS:
                    self._send_home(task, burst)
            if burst.is_filtered:
                soonest = min(soonest, now + _POLL_NS * (20 if burst.is_over else 1))
        return soonest

    def _send_home(self, task: Task, burst: Burst) -> None:
        """A thread that cannot be woken without harm ends its burst when it wakes."""
        self._end_early(task, burst, _SLEEPY)
        if task.harm_of_stop() <= Harm.WAKES:
            task.interrupt()

    def _end_early(self, task: Task, burst: Burst, reason: str) -> None:
        assert task.area
        self.cut_short(task, reason)
        burst.left_ns -= max(self._left(task, burst), 0)
        task.area[Slot.BUDGET] = 0

    def _left(self, task: Task, burst: Burst) -> float:
        """The program can write to its slots."""
        if burst.log and task.area:
            return min(task.area.signed(Slot.BUDGET) * self._clock.tick_length, burst.left_ns)
        return burst.left_ns

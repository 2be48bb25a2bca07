"""Burst mode: threads run natively, and now and then spend a moment in the cache."""

import os
import random
import time
from contextlib import suppress
from functools import partial

from brstack.engines import procfs
from brstack.engines.software.backend import Registers, machine_code
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.cache.view import CacheView
from brstack.engines.software.output import Output
from brstack.engines.software.sampling.burst_controller import (
    EARLY_SHARE,
    SURPLUS,
    BurstController,
    Pace,
)
from brstack.engines.software.sampling.clock import Clock
from brstack.engines.software.sampling.fast_entry import FastEntry, Snapshot
from brstack.engines.software.sampling.meter import Meters
from brstack.engines.software.sampling.thread_log import BurstLog, LogSource, Sampling
from brstack.engines.software.tracing import unsupported
from brstack.engines.software.tracing.control import Control
from brstack.engines.software.tracing.identity import has_own_filter, identity_of
from brstack.engines.software.tracing.task import Release, Space, Task
from brstack.engines.software.tracing.unsupported import Unrecordable
from brstack.model.events import Lost

_CLUMP_ENTRIES = 256
# A young recording starts bursts more often, so that a short program has some.
_SHORTEST_INTERVAL_NS = 600_000
_YOUNG_NS = 40_000_000
_LONGEST_STEP_NS = 30_000
_LONGEST_STAY_NS = 50_000_000

# A thread waits for a missing block only while the time that such waits have taken is small.
_FIRST_WAITS_NS = 20_000_000
_LEARNING_NS = 2_000_000_000
_LEARNING_SHARE, _WAITING_SHARE = 0.02, 0.002
_ROUND_TRIP_NS = 15_000


class Burst:
    def __init__(self, weight: int) -> None:
        # The processor time that it stands for.
        self.weight = weight
        self.log: BurstLog | None = None
        self.fast_entry: FastEntry | None = None
        # Its first branch's number, its budget in ticks, and their length.
        self.first = self.budget = 0
        self.tick_length = 0.0
        self.began = self.length = 0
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
        self._controller = BurstController(self._interval, sampling.depth)
        self._meters = Meters()
        self._bursts: dict[Task, Burst] = {}
        self._last_active = self._next_tick = 0
        self._patience = float(_FIRST_WAITS_NS)
        self._has_missed = False
        # About how much processor time has been sampled.
        self._age = self._interval // 8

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

    def begin(self, task: Task, view: CacheView, area: ThreadArea, registers: Registers) -> None:
        burst = self._bursts.setdefault(task, Burst(0))
        burst.log = burst.log or self._plan(task, view, area, burst)
        burst.after_call = registers.call >= 0
        task.log, burst.began = burst.log, time.monotonic_ns()
        area[Slot.PATIENT] = burst.is_patient

    def end(self, task: Task) -> None:
        log, burst = task.log, self._bursts.get(task)
        if burst is None or (log is None and task.stop_wanted):
            return
        del self._bursts[task]
        task.log = None
        if log is None or burst.log is None or task.area is None:
            self._meters[task].accounted -= burst.weight
            return
        log.drain()
        log.mark_gap()
        weight, paces = burst.weight, (Pace(0, 0), Pace(0, 0))
        # A lone system call says that the time went to the kernel, and not to what follows.
        if not burst.after_call or task.area[Slot.CALLS]:
            paces = _paces(burst, task.area)
            # One that was cut short leaves time to the next, which is probably in the same code.
            covered = sum(pace.nanoseconds for pace in paces) / (burst.length / 2)
            weight = int(weight * min(covered, 1))
            self._meters[task].accounted -= burst.weight - weight
        elapsed = min(burst.weight, self._interval)
        self._age += elapsed
        self._patience += elapsed * (
            _LEARNING_SHARE if self._age < _LEARNING_NS else _WAITING_SHARE
        )
        samples = self._controller.allow(weight, *paces)
        self._controller.note_kept(burst.log.finish(samples, round(self._controller.period())))

    def has_waited(self, task: Task, nanoseconds: int) -> None:
        burst, self._has_missed = self._bursts.get(task), True
        if burst and burst.is_patient and task.area:
            self._control.expect_more(burst.length)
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
                    task.signals_in_a_row = 0
                    self.end(task)
                elif now - burst.began > _LONGEST_STAY_NS:
                    task.area[Slot.STOP] = True
        age = max(self._age, now - self._last_active)
        share = 24 if age < _YOUNG_NS else 4
        interval = min(max(age // share, _SHORTEST_INTERVAL_NS), self._interval)
        self._next_tick = now + int(interval * random.uniform(0.8, 1.2))
        due = []
        for task, meter in self._meters.running(now, interval):
            self._last_active = now
            is_free = task not in self._bursts and task.space and task.space.release is Release.NO
            if is_free and (weight := meter.take_time(interval)):
                if self._output.is_behind:
                    self._skip(task, now)
                    continue
                due.append(task)
                self._prepare(task, Burst(weight))
        for task in due:
            self._start(task, self._bursts[task])
            self._control.expect_more(self._bursts[task].length if self._has_missed else 0)
        self._has_missed = self._has_missed and not due
        return self._next_tick

    def _skip(self, task: Task, now: int) -> None:
        """To wait for the output would hold the program up."""
        self._output.write(Lost(now, *task.ids, 1))
        self._output.warn("some bursts were left out, because the output is not keeping up")

    def _prepare(self, task: Task, burst: Burst) -> None:
        """Does what can be done before the thread is stopped, which also warms our own caches."""
        self._bursts[task] = burst
        space, area = task.space, task.area
        if space and space.view and area:
            with suppress(OSError, Unrecordable):  # these come up again once it has stopped
                log = self._plan(task, space.view, area, burst)
                self._inspect(task, space, burst)
                burst.log = log

    def _start(self, task: Task, burst: Burst) -> None:
        """Stops the thread. Given a processor of our own, waits for that and tries a fast entry."""
        space = task.space
        view = space.view if space else None
        is_plain = burst.log and self._control.has_spare and task.is_undisturbed
        if not (is_plain and burst.fast_entry and space and view and view.is_ready):
            task.interrupt()
            return
        task.stop_wanted = True
        way_in = partial(self._translate, task, space), view.routine("enter")
        with suppress(OSError, Unrecordable):  # these come up again in the dispatcher
            if burst.fast_entry.attempt(partial(self._judge, task, space, burst), *way_in):
                task.inside, task.stop_wanted = True, False
                task.log, burst.began = burst.log, time.monotonic_ns()

    def _translate(self, task: Task, space: Space, pc: int) -> int:
        return 0 if space.is_moving else space.code.translate(task.tid, pc, True)

    def _inspect(self, task: Task, space: Space, burst: Burst) -> None:
        meter = self._meters[task]
        if burst.fast_entry is None:
            descriptors = *meter.descriptors(), space.code.memory.descriptor
            burst.fast_entry = FastEntry(task.tid, descriptors)
        view, area = space.view, task.area
        if view and area:
            burst.fast_entry.aim(
                view.base, view.cache.segment.address, area.thread_base, area.address
            )
        self._judge(task, space, burst, burst.fast_entry.look())
        task.note_name(meter.name, self._output)

    def _judge(self, task: Task, space: Space, burst: Burst, snapshot: Snapshot) -> None:
        if not snapshot.is_intact:
            raise Unrecordable(unsupported.TOOK_OUR_MEMORY)
        if snapshot.status != space.status:
            status = procfs.parse_status(os.fsdecode(snapshot.status))
            if machine_code.has_shadow_stack(status):
                raise Unrecordable(unsupported.SHADOW_STACK)
            space.status, space.is_filtered = snapshot.status, has_own_filter(status)
            if space.identity:
                space.is_moving |= space.identity.cache_key != identity_of(task.tid).cache_key
        space.code.check(task.tid, snapshot.status, snapshot.faults)
        burst.is_patient = self._patience > 0 and not space.is_filtered
        if task.area:
            task.area[Slot.PATIENT] = burst.is_patient

    def _plan(self, task: Task, view: CacheView, area: ThreadArea, burst: Burst) -> BurstLog:
        burst.length, period = self._controller.plan(burst.weight or self._interval)
        clump = max(_CLUMP_ENTRIES // self._sampling.depth * burst.weight // self._interval, 1)
        burst.first = random.randrange(period * clump)
        sampling = self._sampling._replace(period=period, phase=burst.first, clump=clump)
        source = LogSource(task.ids, view, area, self._clock, self._output)
        log = BurstLog(source, sampling, 1 / SURPLUS, round(self._controller.period()))
        burst.tick_length = self._clock.reading()[2]
        burst.budget = int(burst.length / burst.tick_length) if burst.weight else -1
        area[Slot.BUDGET] = area[Slot.EARLY_BUDGET] = burst.budget
        area[Slot.LATE_BUDGET] = int(burst.budget * (1 - EARLY_SHARE))
        area[Slot.EARLY_COUNT] = burst.first
        area[Slot.LONGEST] = int(_LONGEST_STEP_NS / burst.tick_length)
        area[Slot.STAMP] = area[Slot.CALLS] = 0
        return log


def _paces(burst: Burst, area: ThreadArea) -> tuple[Pace, Pace]:
    """Those of the early part and of the rest. The program can write to its slots."""
    counts = burst.first, area.signed(Slot.EARLY_COUNT), area.signed(Slot.FIRST)
    budgets = burst.budget, area.signed(Slot.EARLY_BUDGET), area.signed(Slot.BUDGET)
    early, late = (
        Pace(
            max(counts[i + 1] - counts[i], 0),
            max(budgets[i] - budgets[i + 1], 0) * burst.tick_length,
        )
        for i in (0, 1)
    )
    return early, late

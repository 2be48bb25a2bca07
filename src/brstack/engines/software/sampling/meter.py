"""Watches how much processor time threads use, without stopping them."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from brstack.engines.software.tracing.memory import ProcFile
from brstack.engines.software.tracing.task import Task

# The kernel adds to a running thread's time only at a scheduler tick.
_LONGEST_TICK_NS = 4_000_000
_MOST_INTERVALS_OWED = 8
_MOST_INTERVALS_AT_ONCE = 3
# Idle threads are looked at less often: about this many at each poll.
_IDLE_THREADS_PER_POLL = 16


class Meter:
    def __init__(self, task: Task) -> None:
        self.name = task.name
        self.idle_polls = 0
        self.next_poll = 0
        self._task = task
        self._schedule = self._open("schedstat")
        self.runtime, self._turns = self._read_schedule()
        # The part of `runtime` that bursts have stood for.
        self.accounted = self.runtime
        self._quiet_since = time.monotonic_ns()

    def poll(self, now: int) -> int:
        """Returns the time that it has used since the last poll."""
        runtime, turns = self._read_schedule()
        used = runtime - self.runtime
        if used or turns != self._turns:
            self.runtime, self._turns, self._quiet_since, self.idle_polls = runtime, turns, now, 0
        else:
            self.idle_polls += 1
        return used

    def is_running(self) -> bool:
        head, _, rest = self._stat.read().rpartition(b") ")
        self.name = os.fsdecode(head.partition(b"(")[2])
        return rest.startswith(b"R")

    def take_time(self, interval: int) -> int:
        """The time that a burst now would stand for, or 0 if none is due."""
        self.accounted = max(self.accounted, self.runtime - _MOST_INTERVALS_OWED * interval)
        owed = self.runtime - self.accounted
        if owed <= min(interval - _LONGEST_TICK_NS, 0):
            return 0
        weight = min(max(owed, interval // 2), _MOST_INTERVALS_AT_ONCE * interval)
        self.accounted += weight
        return weight

    def asleep_since(self) -> int:
        """For a thread that has just been woken and stopped."""
        was_asleep = self.idle_polls > 1 and self._read_schedule()[1] == self._turns + 1
        return self._quiet_since if was_asleep else time.monotonic_ns()

    def descriptors(self) -> tuple[int, int]:
        """Of the thread's status and its process's stat."""
        return self._status.descriptor, self._process_stat.descriptor

    def _read_schedule(self) -> tuple[int, int]:
        runtime, _, turns = self._schedule.read().split()
        return int(runtime), int(turns)

    def _open(self, name: str) -> ProcFile:
        return ProcFile(self._task.pid, f"task/{self._task.tid}/{name}")

    @cached_property
    def _stat(self) -> ProcFile:
        return self._open("stat")

    @cached_property
    def _status(self) -> ProcFile:
        return self._open("status")

    @cached_property
    def _process_stat(self) -> ProcFile:
        return ProcFile(self._task.pid, "stat")


class Meters:
    def __init__(self) -> None:
        self._processes: dict[int, dict[Task, Meter]] = {}
        # How much of each process's time has been traced to its threads.
        self._explained: dict[int, int] = {}
        self._polls = 0

    def __getitem__(self, task: Task) -> Meter:
        return self._processes[task.pid][task]

    def add(self, task: Task) -> None:
        meter = Meter(task)
        self._processes.setdefault(task.pid, {})[task] = meter

    def remove(self, task: Task) -> None:
        meters = self._processes.get(task.pid, {})
        meters.pop(task, None)
        if not meters:
            self._processes.pop(task.pid, None)
            self._explained.pop(task.pid, None)

    def running(self, now: int, interval: int) -> Iterator[tuple[Task, Meter]]:
        """The threads that are on a processor, or waiting for one."""
        self._polls += 1
        for pid, meters in self._processes.items():
            patience = len(meters) // _IDLE_THREADS_PER_POLL
            everyone = bool(patience) and self._has_unexplained_time(pid, interval)
            for task, meter in meters.items():
                if everyone or meter.next_poll <= self._polls:
                    with suppress(OSError):
                        used = meter.poll(now)
                        if patience and not everyone:
                            self._explained[pid] += used
                        meter.next_poll = self._polls + min(meter.idle_polls // 8, patience)
                        is_recent = meter.idle_polls * interval <= 2 * _LONGEST_TICK_NS
                        if is_recent and meter.is_running():
                            yield task, meter

    def _has_unexplained_time(self, pid: int, interval: int) -> bool:
        try:
            total = time.clock_gettime_ns(~pid << 3 | 2)  # the process's CPU clock
        except OSError:
            total = self._explained.setdefault(pid, 0)
        if total - self._explained.setdefault(pid, 0) < 4 * interval:
            return False
        self._explained[pid] = total
        return True

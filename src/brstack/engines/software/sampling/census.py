"""Finds which threads of a tree of processes are on a processor, without stopping any."""

import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from brstack.engines.common import procfs

# The kernel adds to a running thread's time only at a scheduler tick.
_LONGEST_TICK_NS = 20_000_000
# Of a process's threads that were not running when last seen, about so many are looked at.
_IDLE_THREADS = 16


class Running(NamedTuple):
    pid: int
    tid: int
    # It stands for so many threads, since those like it are not all looked at.
    weight: float


class _Process:
    def __init__(self, now: int) -> None:
        self.cpu_time, self.changed = -1, now
        self.threads = 1
        # The machine's newest id when its children were last listed.
        self.listed_at = ""
        # For the threads that were last seen runnable, their time on a processor and waiting.
        self.schedules: dict[int, tuple[int, int]] = {}


class Census:
    """Finds the running threads of some processes.

    With `inherit`, it also covers its roots' descendants, and what `orphans` lists.
    """

    def __init__(self, roots: list[int], inherit: bool, orphans: Callable[[], list[int]]) -> None:
        self._inherit, self._orphans = inherit, orphans
        self.processes = {pid: _Process(0) for pid in roots}

    def running(self, now: int) -> Iterator[Running]:
        """A runnable thread counts only as often as it gets a processor."""
        for pid, process in self._active(now):
            with suppress(OSError):
                tids = [pid] if process.threads == 1 else procfs.threads(pid)
                for tid in process.schedules.keys() - tids:
                    del process.schedules[tid]
                idle = set(tids).difference(process.schedules)
                chance = min(_IDLE_THREADS / max(len(idle), 1), 1)
                for tid in tids:
                    if tid not in idle or random.random() < chance:
                        with suppress(OSError):
                            if random.random() < self._share(pid, tid, process):
                                yield Running(pid, tid, 1 / chance if tid in idle else 1)

    def _active(self, now: int) -> list[tuple[int, _Process]]:
        """The processes that have run lately. Only those can have made children."""
        newest = procfs.newest_pid()
        pending, active = list(self.processes), []
        if self._inherit:
            pending += self._new(self._orphans(), now)
        for pid in pending:
            process = self.processes[pid]
            try:
                cpu_time = time.clock_gettime_ns(~pid << 3 | 2)
            except OSError:
                del self.processes[pid]
                continue
            if cpu_time != process.cpu_time:
                process.cpu_time, process.changed = cpu_time, now
            if now - process.changed < _LONGEST_TICK_NS:
                active.append((pid, process))
                if self._inherit and process.listed_at != newest:
                    process.listed_at = newest
                    with suppress(OSError):
                        pending += self._new(procfs.children(pid), now)
        return active

    def is_empty(self) -> bool:
        """Whether all have exited, though their parents may have yet to wait for them."""
        return all(map(_has_exited, self.processes))

    def _new(self, pids: list[int], now: int) -> list[int]:
        new = [pid for pid in pids if pid not in self.processes and pid != os.getpid()]
        self.processes.update((pid, _Process(now)) for pid in new)
        return new

    def _share(self, pid: int, tid: int, process: _Process) -> float:
        stat = procfs.stat(pid, tid)
        process.threads = stat.threads
        before = process.schedules.pop(tid, (0, 0))
        if stat.state != "R" or stat.is_kernel_worker:
            return 0
        ran, waited = process.schedules[tid] = procfs.schedule(tid)
        ran, waited = ran - before[0], waited - before[1]
        return ran / (ran + waited) if ran + waited > 0 else 1


def _has_exited(pid: int) -> bool:
    with suppress(OSError):
        stat = procfs.stat(pid, pid)
        return stat.state in "ZX" and stat.threads <= 1
    return True

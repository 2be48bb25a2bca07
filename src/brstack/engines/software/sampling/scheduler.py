"""Starts bursts: now and then, it seizes the threads that happen to be running.

Between its bursts a thread has no tracer, so signals, forks and debuggers work as they do alone.
"""

import os
import time
from contextlib import suppress

from brstack.engines.common import procfs
from brstack.engines.software.sampling.burst_controller import BurstController
from brstack.engines.software.sampling.bursts import Bursts
from brstack.engines.software.sampling.census import Census, Running
from brstack.engines.software.sampling.ignored_signals import SignalRisks
from brstack.engines.software.sampling.inspection import is_all_ours
from brstack.engines.software.tracing import attach, images, permission, privileges, unsupported
from brstack.engines.software.tracing.task import TracedSpace
from brstack.engines.software.tracing.tracees import Tracees
from brstack.engines.software.tracing.unsupported import Unrecordable
from brstack.model.description import POOR_SHARE
from brstack.model.events import Comm, Exit, Lost

# Less unsampled time than this is not worth a warning.
_LITTLE_NS = 20_000_000
# To estimate the error takes a pass over all edges, so it is done once in so many rounds.
_ROUNDS_PER_ESTIMATE = 8
_FEW_THREADS = 64
_SLOW_OUTPUT = "the output was not keeping up"


class Scheduler:
    """Starts rounds of bursts, and accounts for the time that they could not sample."""

    def __init__(
        self, tracees: Tracees, bursts: Bursts, controller: BurstController, census: Census
    ) -> None:
        self._tracees, self._bursts = tracees, bursts
        self._controller, self._census = controller, census
        self._output, self._risks = tracees.output, SignalRisks()
        self._interval = self._due = 0
        self._is_stopped = False
        self._named: set[tuple[int, int]] = set()
        self._most_named = _FEW_THREADS
        self._rounds, self._error, self._own_time = 0, 1.0, time.thread_time_ns()

    @property
    def is_finished(self) -> bool:
        return self._census.is_empty()

    def tick(self, now: int) -> int:
        """Returns when to tick next."""
        if now >= self._due:
            if self._tracees.has_begun and not self._is_stopped:
                self._run_round(now)
                self._forget_exited(now)
            self._interval = self._controller.next_interval(self._error)
            self._due = time.monotonic_ns() + self._interval
        return self._due

    def stop(self) -> None:
        """Seizes the threads of each process that has the cache, so that one can unmap it."""
        self._is_stopped = True
        for pid, space in list(self._tracees.spaces.items()):
            with suppress(OSError):
                if space.is_mapped and space.is_alive and is_all_ours(pid, space):
                    attach.seize_threads(self._tracees, pid, space)
        missed, total = self._output.meter.times
        if missed > max(POOR_SHARE * total, _LITTLE_NS):
            reason = self._output.meter.main_cause
            self._output.warn(f"{missed / total:.0%} of the time was not sampled, because {reason}")

    def _run_round(self, now: int) -> None:
        started = 0
        for running in list(self._census.running(now)):
            # The first round follows no interval, and so only shows the census the threads.
            if self._interval and running.tid not in self._tracees.tasks:
                interval = round(self._interval * running.weight)
                with suppress(ProcessLookupError, FileNotFoundError):
                    if reason := self._start(running, interval, now):
                        self._output.meter.add_time(interval, reason)
                    else:
                        started += 1
        if started:
            self._output.meter.start_round()
        self._rounds += 1
        if self._rounds < _ROUNDS_PER_ESTIMATE or self._rounds % _ROUNDS_PER_ESTIMATE == 0:
            error = self._output.meter.accuracy().error
            self._error = 1 if error is None else error
        before, self._own_time = self._own_time, time.thread_time_ns()
        self._controller.end_round(started, self._own_time - before)

    def _forget_exited(self, now: int) -> None:
        spaces = self._tracees.spaces
        for pid in spaces.keys() - self._census.processes.keys():
            if not spaces[pid].is_alive:
                self._tracees.forget(pid)
        # Exits go unseen, so now and then it looks for those of the threads that it has named.
        if len(self._named) > self._most_named:
            for pid, tid in list(self._named):
                if not os.path.exists(f"/proc/{pid}/task/{tid}"):
                    self._named.remove((pid, tid))
                    self._output.write(Exit(now, pid, tid, 0, 0))
            self._most_named = 2 * len(self._named) + _FEW_THREADS

    def _start(self, running: Running, interval: int, now: int) -> str:
        """Returns the reason if it could not."""
        pid, tid, _ = running
        if self._output.is_behind:
            self._output.write(Lost(now, pid, tid, 1))
            return _SLOW_OUTPUT
        try:
            space = self._space_of(pid, tid, now)
            reason = space.refusal or self._passing_refusal(space, tid, now)
            if reason or not attach.seize(tid):
                return reason
        except Unrecordable as error:
            return str(error)
        except PermissionError:
            return permission.explain_refusal(tid, is_child=False)
        except (ProcessLookupError, FileNotFoundError):
            raise
        except OSError as error:
            return unsupported.explain(error)
        task = self._tracees.adopt(tid, pid, space)
        self._named |= {(pid, pid), (pid, tid)}
        if space.is_alive:  # it may have run exec just before it was seized
            self._bursts.start(task, interval)
        task.interrupt()
        return ""

    def _space_of(self, pid: int, tid: int, now: int) -> TracedSpace:
        space = self._tracees.spaces.get(pid)
        if space and space.is_alive:
            return space
        if unsupported.borrows_memory(pid):
            raise Unrecordable("a vfork child shares its parent's memory")
        self._output.write(Comm(now, pid, pid, procfs.name(pid), is_exec=True))
        return self._tracees.meet(tid, pid)

    def _passing_refusal(self, space: TracedSpace, tid: int, now: int) -> str:
        stat = procfs.stat(space.pid, tid)
        if stat.parent in self._census.processes and images.links_of(stat.parent).ptrace:
            return "its parent may trace it, at a moment that bursts would miss; use -c N"
        if unsupported.may_exec_soon(space.pid, stat) and privileges.are_at_risk_in_path():
            return "a process that has just forked may be starting a setuid program; run as root"
        return self._risks.refusal(space, tid, stat, now)

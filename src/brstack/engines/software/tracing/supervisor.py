"""The recorder's loop: serves the threads in the cache, handles stops, and decides when to end."""

import os
import signal
import time
from contextlib import suppress

from brstack.engines.common import launch
from brstack.engines.common.launch import Command, HeldSignals
from brstack.engines.software.sampling.scheduler import Scheduler
from brstack.engines.software.tracing import ptrace, requests
from brstack.engines.software.tracing.control import Control
from brstack.engines.software.tracing.dispatcher import STOP_SIGNALS, Dispatcher
from brstack.engines.software.tracing.group_witness import GroupWitness
from brstack.engines.software.tracing.ptrace import WaitReport
from brstack.engines.software.tracing.task import Release
from brstack.engines.software.tracing.tracees import Tracees

_TERMINAL_STOPS = STOP_SIGNALS - {signal.SIGSTOP}
HELD_SIGNALS = launch.ENDING_SIGNALS | _TERMINAL_STOPS

_ROUND_NS = 50_000_000
_RELEASE_TICK_NS = 500_000
_LONGEST_RELEASE_NS = 5_000_000_000
# One request is often followed by more, and to wake takes longer than to answer.
_SPIN_NS, _BURST_SPIN_NS = 1_000_000, 150_000
_REPORTS_AT_ONCE = 32


class Supervisor:
    """Records `command`, or else whatever `tracees` has adopted while `command` runs."""

    def __init__(
        self,
        tracees: Tracees,
        dispatcher: Dispatcher,
        scheduler: Scheduler | None,
        control: Control,
        signals: HeldSignals,
        witness: GroupWitness | None,
        command: Command | None,
        duration: float | None,
    ) -> None:
        self._tracees, self._control, self._signals = tracees, control, signals
        self._command = command
        self._is_attached = command is None or command.pid not in tracees.tasks
        self._dispatcher, self._scheduler = dispatcher, scheduler
        self._stop_at = time.monotonic_ns() + int(duration * 1e9) if duration else None
        self._give_up_at = 0
        self._next_round = 0
        self._has_more_reports = True
        self._witness = witness
        self._suspend_wanted = self._has_lost_all = False
        self.wait_status: int | None = None

    def run(self) -> None:
        tracees, control = self._tracees, self._control
        spin = _SPIN_NS if tracees.mode.is_continuous else _BURST_SPIN_NS
        next_tick, is_busy = 0, False
        while True:
            now = time.monotonic_ns()
            if now >= next_tick:
                next_tick = self._tick(now)
                if self._is_over(now):
                    break
            askers = control.wait(now, 0 if self._has_more_reports else next_tick, spin * is_busy)
            for task in askers:
                requests.serve(task, tracees)
            is_busy = bool(askers)
            if control.take_child_signal() or self._has_more_reports:
                self._take_reports()
                next_tick, is_busy = 0, is_busy or tracees.mode.is_continuous
        self._finish()
        # Threads that we still trace would stand still at their next stop until we exit.
        while tracees.output.is_busy:
            control.wait(now, now + _RELEASE_TICK_NS, 0)
            control.take_child_signal()
            self._take_reports()

    def _tick(self, now: int) -> int:
        tracees = self._tracees
        if now >= self._next_round:
            self._next_round = now + _ROUND_NS
            self._end_round(now)
        if not self._give_up_at and self._should_stop(now):
            self._stop(now)
        tracees.tick(now)
        soonest = min(self._next_round, self._dispatcher.tick(now), tracees.mode.tick(now))
        if self._scheduler:
            soonest = min(soonest, self._scheduler.tick(now))
        return min(soonest, now + _RELEASE_TICK_NS) if tracees.releasing else soonest

    def _should_stop(self, now: int) -> bool:
        return (
            self.wait_status is not None
            or (self._is_attached and self._has_lost_all)
            or self._tracees.output.has_failed
            or (self._stop_at is not None and now >= self._stop_at)
        )

    def _stop(self, now: int) -> None:
        stays_for_command = not self._is_attached and self.wait_status is None
        if self._scheduler:
            self._scheduler.stop()
        self._tracees.release_all(Release.DETACH if stays_for_command else Release.ON_EXIT)
        self._give_up_at = now + _LONGEST_RELEASE_NS

    def _is_over(self, now: int) -> bool:
        if not self._give_up_at or not (self._is_attached or self.wait_status is not None):
            return False
        return not self._tracees.releasing or now > self._give_up_at

    def _finish(self) -> None:
        tracees = self._tracees
        for task in list(tracees.tasks.values()):
            if task.space and task.space.is_mapped:
                tracees.output.warn(
                    f"the code cache stays mapped in {task.name}, "
                    "because a thread could not be stopped without harm"
                )
            if task.log:
                task.log.drain()
                task.log.mark_gap()
                tracees.mode.end(task)
                task.log.flush()
        if tracees.has_begun:
            tracees.output.end_round(time.monotonic_ns())

    def _end_round(self, now: int) -> None:
        tracees = self._tracees
        self._control.judge_load()  # before the output's thread wakes, and counts as load
        for task in tracees.tasks.values():
            if task.log and tracees.mode.is_continuous:
                task.log.drain()
                if task.log.flush():
                    tracees.check_name(task)
        if tracees.has_begun:
            tracees.output.end_round(now)
        self._has_lost_all = not tracees.tasks and (
            not self._scheduler or self._scheduler.is_finished
        )
        tracees.check_files()
        self._take_reports()
        if not self._has_more_reports:
            tracees.drop_unclaimed()
        self._handle_signals(now)

    def _handle_signals(self, now: int) -> None:
        received = set()
        while info := self._signals.take():
            if info.si_signo in _TERMINAL_STOPS:
                self._suspend_wanted = not self._is_attached
            elif self._is_attached:
                self._stop_at = now
            else:
                received.add(info.si_signo)
        if received and self._command and self._witness:
            for number in received - self._witness.take():  # the command has had the others
                self._command.send(number)
        # The shell waits for us, but the command needs us until it has stopped.
        task = self._tracees.tasks.get(self._command.pid) if self._command else None
        if self._suspend_wanted and (task is None or task.is_suspended):
            self._suspend_wanted = False
            os.kill(os.getpid(), signal.SIGSTOP)

    def _take_reports(self) -> None:
        self._has_more_reports = False
        for _ in range(_REPORTS_AT_ONCE):
            report = ptrace.next_report()
            if report is None:
                return
            # A thread can be killed at any moment; its death is reported next.
            with suppress(ProcessLookupError, FileNotFoundError):
                self._handle(report)
        self._has_more_reports = True

    def _handle(self, report: WaitReport) -> None:
        tracees = self._tracees
        task = tracees.tasks.get(report.tid)
        is_command = self._command is not None and report.tid == self._command.pid
        if report.wait_status is not None:
            if is_command:
                self.wait_status = report.wait_status
            if task:
                tracees.on_exit(task, is_stopped=False)
            tracees.endings.on_death(
                report.tid, report.wait_status, is_command and tracees.has_begun
            )
        elif task is None:
            tracees.on_stranger(report)
        elif report.event == ptrace.EXEC:
            if task := tracees.on_exec(report.tid):
                self._dispatcher.on_start(task)
        elif report.event == ptrace.EXIT:
            tracees.on_exit(task, is_stopped=True)
        elif task.space is None and not is_command:
            tracees.let_go_of_failed(task)
        elif task.space is None:
            task.stop_wanted = False
            task.resume(0 if report.event else report.signal)
        elif report.event in (ptrace.FORK, ptrace.VFORK, ptrace.CLONE):
            if first_stop := tracees.on_clone(task, task.space):
                self._handle(first_stop)
        else:
            self._dispatcher.on_stop(task, task.space, report)

"""Runs one recording: opens the events, starts the command, and drains the rings until the end."""

import itertools
import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import closing

from brstack.engines.common.launch import Command, HeldSignals, sent_by_terminal
from brstack.engines.common.request import Request, Sink
from brstack.engines.hardware import existing
from brstack.engines.hardware.counters import RING_SIZE, Counters
from brstack.engines.hardware.kernel import EVERY_PROCESS, clear_branch_buffers
from brstack.engines.hardware.pipeline import Pipeline
from brstack.engines.hardware.plan import Plan
from brstack.model.errors import BrstackError
from brstack.model.events import Comm, Event

_ROUND_SECONDS = 0.05


def run(request: Request, plan: Plan, sink: Sink, ring_size: int = RING_SIZE) -> int:
    """Records into the sink, and returns the command's status as a shell reports it."""
    command = Command(request.command, request.fixed_addresses) if request.command else None
    with HeldSignals() as signals:
        try:
            pipeline = Pipeline(plan, request.depth, sink, not request.is_attached)
            counters = Counters(plan.events, _threads_to_watch(request, command), ring_size)
            if not counters.has_live_threads:
                raise BrstackError("the process exited before it could be recorded")
            if plan.machine.startswith("ppc"):
                clear_branch_buffers(plan.events[0])
        except BaseException:
            if command:
                command.abandon()
            raise
        session = _Session(request, command, signals)
        try:
            with closing(counters):
                session.record(counters, pipeline, _already_there(request, plan, command))
        finally:
            status = session.finish()
        return status


def _threads_to_watch(request: Request, command: Command | None) -> list[int]:
    if request.all_cpus:
        return [EVERY_PROCESS]
    if request.pids or not command:
        return [tid for tids in existing.threads_of(request.pids).values() for tid in tids]
    return [command.pid]


def _already_there(request: Request, plan: Plan, command: Command | None) -> Iterator[Event]:
    if plan.sees_kernel:
        yield from existing.kernel_mappings()
    for pid in existing.every_pid() if request.all_cpus else request.pids:
        yield from existing.process_events(pid)
    if command and plan.sees_kernel and not request.is_attached:
        # Sampling starts inside execve, a little before the kernel reports the new name.
        yield Comm(0, command.pid, command.pid, os.path.basename(command.name)[:15])


def _write_earlier(earlier: Iterator[Event], counters: Counters, pipeline: Pipeline) -> list[bytes]:
    """Empties the rings meanwhile, and returns their records, which must follow these events.

    A full ring would drop a command's exec, and its samples would get the recorder's own names.
    """
    records: list[bytes] = []
    drained_at = time.monotonic()
    for event in earlier:
        pipeline.write([event])
        if time.monotonic() - drained_at >= _ROUND_SECONDS:
            records += counters.drain()
            drained_at = time.monotonic()
    return [*records, *counters.drain()]


def _growing_pauses() -> Iterator[float]:
    """For awaiting an exit that is most likely moments away."""
    return itertools.chain((0.001, 0.002, 0.005, 0.01, 0.02), itertools.repeat(_ROUND_SECONDS))


class _Session:
    """Decides when a recording starts and ends, and looks after its command and signals.

    With -p or -a the session is attached, and a command only sets the duration.
    """

    def __init__(self, request: Request, command: Command | None, signals: HeldSignals) -> None:
        self._is_attached = request.is_attached
        self._duration = request.duration or math.inf
        self._command = command
        self._signals = signals
        self._is_started = False
        self._status: int | None = None

    def record(self, counters: Counters, pipeline: Pipeline, earlier: Iterator[Event]) -> None:
        # First, so that no mapping can fall between reading /proc and the first record.
        if self._is_attached:
            counters.set_enabled(True)
        records = _write_earlier(earlier, counters, pipeline)
        self._start()
        deadline = time.monotonic() + self._duration
        pauses = _growing_pauses()
        has_begun = self._is_attached
        while True:
            pause = _ROUND_SECONDS if counters.has_live_threads else next(pauses)
            counters.wait(max(0, min(pause, deadline - time.monotonic())))
            if self._is_over(counters) or time.monotonic() >= deadline:
                break
            if pipeline.output.has_failed:
                return  # with nowhere to record to, the command runs on unrecorded
            records += counters.drain()
            # Until the command has surely started, an earlier recording must stay in place.
            if has_begun := has_begun or bool(records):
                pipeline.round(records)
                records = []
        counters.set_enabled(False)
        pipeline.round([*records, *counters.drain()])
        pipeline.finish(counters.lost_records())

    def finish(self) -> int:
        """Waits for a recorded command, or ends one that only set the duration."""
        if self._command and self._is_attached and self._status is None:
            self._start()
            self._command.send(signal.SIGTERM)
            os.waitpid(self._command.pid, 0)
            return 0
        self._start()
        pauses = _growing_pauses()
        while self._command and not self._has_exited():
            self._pass_signals_on()
            time.sleep(next(pauses))
        return self._status or 0

    def _start(self) -> None:
        if self._command and not self._is_started:
            self._is_started = True
            self._command.start()

    def _is_over(self, counters: Counters) -> bool:
        if not self._is_attached:
            self._pass_signals_on()
        elif self._signals.take() or not counters.has_live_threads:
            return True
        return self._has_exited()

    def _pass_signals_on(self) -> None:
        while info := self._signals.take():
            if self._command and not sent_by_terminal(info):
                self._command.send(info.si_signo)

    def _has_exited(self) -> bool:
        if self._command and self._status is None:
            pid, wait_status = os.waitpid(self._command.pid, os.WNOHANG)
            if pid:
                # Set first, so that a command that could not start is not waited for again.
                self._status = 0
                self._status = self._command.finish(wait_status)
        return self._status is not None

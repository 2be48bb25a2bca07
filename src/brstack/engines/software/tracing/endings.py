"""Puts a trace's signals in it, and how each of its processes ended."""

import time

from brstack.engines.common.output import Output
from brstack.engines.software.backend import Registers
from brstack.engines.software.tracing import ptrace
from brstack.engines.software.tracing.task import Task
from brstack.model.events import Signal
from brstack.model.signals import ending_event, signal_event


class Endings:
    """Does nothing unless the output is a trace."""

    def __init__(self, output: Output) -> None:
        self._output = output
        # A signal waits until it is known whether its thread's trace breaks off before it.
        self._signals: dict[int, Signal] = {}
        # The processes whose first threads have exited. Their status comes after the last one's.
        self._dying: set[int] = set()

    def on_signal(self, task: Task, registers: Registers) -> None:
        """The stopped thread is about to be given a signal."""
        if self._output.is_trace:
            info = ptrace.signal_info(task.tid)
            self._signals[task.tid] = signal_event(
                time.monotonic_ns(), task.ids, info.number, registers.pc, info.code, info.address
            )

    def write_signal(self, task: Task) -> None:
        """The kernel has acted on the thread's latest signal."""
        if event := self._signals.pop(task.tid, None):
            self._output.write(event)

    def on_exit(self, task: Task, registers: Registers | None) -> None:
        """`registers` are the program's own, if the thread has stopped on its way out."""
        if self._output.is_trace and task.tid == task.pid:
            self._dying.add(task.pid)

    def on_death(self, tid: int, wait_status: int, is_command: bool) -> None:
        if tid in self._dying or (is_command and self._output.is_trace):
            self._dying.discard(tid)
            self._output.write(ending_event(time.monotonic_ns(), tid, wait_status))

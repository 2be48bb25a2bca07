"""Puts in a trace its signals, how each process ended, and the stacks of those killed."""

import os
import struct
import time
from contextlib import suppress

from brstack.engines.common.output import Output
from brstack.engines.software.backend import Registers
from brstack.engines.software.tracing import ptrace
from brstack.engines.software.tracing.task import Task
from brstack.model.errors import BrstackError
from brstack.model.events import Backtrace, Signal
from brstack.model.signals import ending_event, signal_event

# A stack of the usual 8 MB can hold half as many.
_MOST_FRAMES = 1 << 20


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
        if self._output.is_trace and registers and registers.is_64_bit:
            # Without one, a reader finds the stack from the branches, which takes longer.
            with suppress(OSError, BrstackError):
                if os.WIFSIGNALED(ptrace.message(task.tid)) and (
                    found := _unwound(task, registers)
                ):
                    self._output.write(found)

    def on_death(self, tid: int, wait_status: int, is_command: bool) -> None:
        if tid in self._dying or (is_command and self._output.is_trace):
            self._dying.discard(tid)
            self._output.write(ending_event(time.monotonic_ns(), tid, wait_status))


def _unwound(task: Task, registers: Registers) -> Backtrace | None:
    """None unless the whole stack can be unwound."""
    from brstack.engines.software.sampling.stacks import ThreadStacks

    assert task.space
    stacks, memory = ThreadStacks(task.tid, task.space.code), task.space.code.memory
    stack, frames = stacks.of_stopped(registers, _MOST_FRAMES), []
    if not stack.frames and len(top := memory.read(registers.sp, 8)) == 8:
        # A call has led to something that is not code. Go on from within that call.
        caller, frames = registers.copy(), [(registers.pc, False)]
        caller.pc, caller.sp = int.from_bytes(top, "little") - 1, registers.sp + 8
        stack = stacks.of_stopped(caller, _MOST_FRAMES)
        stack.frames[:1] = [each._replace(pc=each.pc + 1) for each in stack.frames[:1]]
    if stack.is_cut:
        return None
    frames += ((frame.pc, frame.pc != frame.address) for frame in stack.frames)
    addresses, are_returns = zip(*frames, strict=True)
    packed = struct.pack(f"<{len(addresses)}Q", *addresses)
    return Backtrace(time.monotonic_ns(), *task.ids, packed, bytes(are_returns))

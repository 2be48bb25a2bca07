"""Puts in a trace its signals, how each process ended, and the stacks of those killed."""

import os
import struct
import time
from contextlib import suppress

from brstack.engines.common.output import Output
from brstack.engines.software.backend import Registers
from brstack.engines.software.tracing import ptrace
from brstack.engines.software.tracing.task import Release, Task, TracedSpace
from brstack.engines.software.tracing.unsupported import Unrecordable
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
        # By tid, the wait status of a process's last thread, until its trace has ended.
        self._statuses: dict[int, int] = {}
        # For each process that is on its way out, whether its ending has been written.
        self._has_ended: dict[int, bool] = {}

    def on_signal(self, task: Task, registers: Registers) -> None:
        """The stopped thread is about to be given a signal."""
        if self._output.is_trace:
            info = ptrace.signal_info(task.tid)
            self._signals[task.tid] = signal_event(
                time.monotonic_ns(), task.ids, info.number, registers.pc, info.code, info.address
            )

    def write_signal(self, task: Task) -> None:
        """The kernel has acted on the thread's latest signal, or the thread's trace has ended."""
        if event := self._signals.pop(task.tid, None):
            self._output.write(event)
        if task.space is None and (status := self._statuses.pop(task.tid, None)) is not None:
            self._end(task.pid, status)

    def on_exit(self, task: Task, registers: Registers | None) -> None:
        """`registers` are the program's own, if the thread has stopped on its way out."""
        if not self._output.is_trace:
            return
        if task.tid == task.pid:
            self._has_ended[task.pid] = False
        # Without a backtrace, a reader finds the stack from the branches, which takes longer.
        with suppress(OSError, BrstackError, Unrecordable):
            if registers and task.space:
                status = ptrace.message(task.tid)
                # A recorder that has attached may be gone before the kernel says it again.
                left = [each for each in task.space.tasks.values() if each.pid == task.pid]
                if left == [task] and task.space.release is Release.NO:
                    self._statuses[task.tid] = status
                if os.WIFSIGNALED(status) and (found := _unwound(task, task.space, registers)):
                    self._output.write(found)

    def on_death(self, tid: int, wait_status: int, is_command: bool) -> None:
        if not self._has_ended.get(tid, not (is_command and self._output.is_trace)):
            self._end(tid, wait_status)
        self._has_ended.pop(tid, None)

    def _end(self, pid: int, wait_status: int) -> None:
        self._has_ended[pid] = True
        self._output.write(ending_event(time.monotonic_ns(), pid, wait_status))


def _unwound(task: Task, space: TracedSpace, registers: Registers) -> Backtrace | None:
    """None unless the whole stack can be unwound."""
    from brstack.engines.software.sampling.stacks import ThreadStacks

    if not registers.is_64_bit:
        return None
    if space.view and space.view.is_ready and not space.is_moving:
        # A process that was asleep from the start has had none of its mappings looked at.
        space.code.region_at(task.tid, registers.pc, True)
    stacks, memory = ThreadStacks(task.tid, space.code), space.code.memory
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

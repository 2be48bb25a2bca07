"""Rebuilds the calls of a trace's threads, for `calls`, timelines and flame graphs."""

from collections.abc import Iterator
from typing import NamedTuple

from brstack.execution.call_stack import CHANGE, CallStack
from brstack.execution.replay import ExecutedPiece, Execution
from brstack.execution.stack_effects import Label, StackEffects
from brstack.model.events import Comm, TraceError


class StackChanges(NamedTuple):
    """How one thread's call stack changed during one piece of its trace.

    `changes` is an array of frames.pxd's Change. The thread has then got to `instruction`
    and `time`.
    """

    pid: int
    tid: int
    changes: bytes
    instruction: int
    time: int


class Call(NamedTuple):
    """One call of a function, from its first instruction up to `end_instruction`.

    The root has depth 0. Times are in nanoseconds, estimated between the trace's timestamps.
    """

    tid: int
    depth: int
    binary: str
    name: str
    start_instruction: int
    end_instruction: int
    start_time: int
    end_time: int


class CallStacks:
    """Follows the call stack of each thread in an execution, and yields the changes."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._table = StackEffects(execution.spans)
        self.labels: list[Label] = self._table.labels
        self.label_places = self._table.label_places

    def __iter__(self) -> Iterator[StackChanges | TraceError]:
        stacks: dict[int, CallStack] = {}
        for item in self._execution:
            if isinstance(item, ExecutedPiece):
                piece = item.piece
                if piece.tid not in stacks:
                    stacks[piece.tid] = CallStack(self._table, self._execution.spans)
                stack = stacks[piece.tid]
                stack.instruction = item.first
                space = self._execution.images.spaces.of(piece.pid)
                changes = stack.follow(piece, item.numbers, space)
                yield StackChanges(piece.pid, piece.tid, changes, stack.instruction, stack.time)
                continue
            if isinstance(item, Comm):
                if item.tid in stacks:
                    stacks[item.tid].restart()
                continue
            if item.tid in stacks:
                stacks[item.tid].lose_track()
            yield item

    def calls(self) -> Iterator[Call]:
        """Each call as it ends, so callees come before their callers."""
        open_frames: dict[int, list[tuple[int, int, int]]] = {}
        latest: dict[int, StackChanges] = {}

        def close(tid: int, kept: int, instruction: int, time: int) -> Iterator[Call]:
            frames = open_frames.setdefault(tid, [])
            while len(frames) > kept:
                label, first, began = frames.pop()
                yield Call(tid, len(frames), *self.labels[label], first, instruction, began, time)

        for item in self:
            if isinstance(item, StackChanges):
                latest[item.tid] = item._replace(changes=b"")
                for kept, opened, label, instruction, time, *_ in CHANGE.iter_unpack(item.changes):
                    yield from close(item.tid, kept, instruction, time)
                    if opened:
                        open_frames[item.tid].append((label, instruction, time))
        for item in latest.values():
            yield from close(item.tid, 0, item.instruction, item.time)

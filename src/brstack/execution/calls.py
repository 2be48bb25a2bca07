"""The changes to the call stacks of a trace's threads."""

from collections.abc import Iterator
from typing import NamedTuple

from brstack.execution.call_stack import CHANGE, CallStack
from brstack.execution.replay import ExecutedPiece, Execution
from brstack.execution.stack_effects import Functions, Label
from brstack.model.events import Comm, TraceError


class Changes(NamedTuple):
    """Some of frames.py's changes, after which the thread has got to `instruction` and `time`."""

    pid: int
    tid: int
    changes: bytes
    instruction: int
    time: int


class Call(NamedTuple):
    """A frame, from its first instruction up to `end_instruction`. The root has depth 0.

    Times are in nanoseconds, and are estimated between the trace's timestamps.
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
    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._functions = Functions(execution.spans)
        self.labels: list[Label] = self._functions.labels

    def __iter__(self) -> Iterator[Changes | TraceError]:
        stacks: dict[int, CallStack] = {}
        for item in self._execution:
            if isinstance(item, ExecutedPiece):
                piece = item.piece
                if piece.tid not in stacks:
                    stacks[piece.tid] = CallStack(self._functions, self._execution.spans)
                stack = stacks[piece.tid]
                stack.instruction = item.first
                space = self._execution.book.spaces.of(piece.pid)
                changes = stack.follow(piece, item.numbers, space)
                yield Changes(piece.pid, piece.tid, changes, stack.instruction, stack.time)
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
        latest: dict[int, Changes] = {}

        def close(tid: int, kept: int, instruction: int, time: int) -> Iterator[Call]:
            frames = open_frames.setdefault(tid, [])
            while len(frames) > kept:
                label, first, began = frames.pop()
                yield Call(tid, len(frames), *self.labels[label], first, instruction, began, time)

        for item in self:
            if isinstance(item, Changes):
                latest[item.tid] = item._replace(changes=b"")
                for kept, opened, label, instruction, time, *_ in CHANGE.iter_unpack(item.changes):
                    yield from close(item.tid, kept, instruction, time)
                    if opened:
                        open_frames[item.tid].append((label, instruction, time))
        for item in latest.values():
            yield from close(item.tid, 0, item.instruction, item.time)

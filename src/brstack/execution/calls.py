"""Rebuilds the calls of a trace's threads, for `calls`, timelines and flame graphs."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import starmap
from typing import NamedTuple

from brstack.execution.backtrace import BacktraceFrame, named_stack
from brstack.execution.call_rows import ROW, OpenCalls
from brstack.execution.call_stack import CallStack
from brstack.execution.replay import ExecutedPiece, Execution
from brstack.execution.stack_effects import SITE_OFFSET, Label, StackEffects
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
    One that `began_earlier` was under way when its thread's trace began, or went on after a gap.
    """

    tid: int
    depth: int
    binary: str
    name: str
    start_instruction: int
    end_instruction: int
    start_time: int
    end_time: int
    began_earlier: bool = False


class CallStacks:
    """Follows the call stack of each thread in an execution, and yields the changes.

    `wanted_labels` has a byte for each label, which says whether it is the function `wanted`.
    """

    def __init__(
        self, execution: Execution, wanted: str | None = None, has_changes: bool = True
    ) -> None:
        """It is quicker without the changes, which a backtrace does not need."""
        self._execution, self._has_changes = execution, has_changes
        self._table = StackEffects(execution.spans, wanted)
        self._stacks: dict[int, CallStack] = {}
        # Each thread's process and next instruction.
        self._positions: dict[int, tuple[int, int]] = {}
        self.labels: list[Label] = self._table.labels
        self.label_places = self._table.label_places
        self.wanted_labels = self._table.wanted_labels

    def __iter__(self) -> Iterator[StackChanges | TraceError]:
        return filter(None, map(self.follow, self._execution))

    def follow(self, item: ExecutedPiece | TraceError | Comm) -> StackChanges | TraceError | None:
        """Takes the execution's next item."""
        stacks, spans = self._stacks, self._execution.spans
        if isinstance(item, ExecutedPiece):
            piece = item.piece
            if piece.tid not in stacks:
                stacks[piece.tid] = CallStack(self._table, spans, not self._has_changes)
            stack = stacks[piece.tid]
            stack.instruction = item.first
            space = self._execution.images.spaces.of(piece.pid)
            changes = stack.follow(piece, item.numbers, space)
            address = piece.start
            if item.numbers:
                span = spans[memoryview(item.numbers).cast("I")[-1]]
                address = span.branch.target if span.branch else span.end
            self._positions[piece.tid] = piece.pid, address
            return StackChanges(piece.pid, piece.tid, changes, stack.instruction, stack.time)
        if isinstance(item, Comm):
            if item.tid in stacks:
                stacks[item.tid].restart()
            return None
        if item.tid in stacks:
            stacks[item.tid].lose_track()
        return item

    def backtrace(self, tid: int, address: int | None = None) -> list[BacktraceFrame]:
        """The stack as far as it has been followed. `address` replaces the innermost one."""
        if tid not in self._positions:
            return []
        pid, position = self._positions[tid]
        table = self._execution.images.table(pid)

        def resumption(site: int, is_interruption: bool) -> tuple[int, bool]:
            block = None if is_interruption else table.block(site)
            return (site + (block.sizes[0] if block else SITE_OFFSET)) % 2**64, not is_interruption

        callers = starmap(resumption, self._stacks[tid].sites())
        return named_stack(table.space, [(address or position, False), *callers])

    def rows(self) -> Iterator[tuple[int, bytes]]:
        """A thread's id and some of its calls as they end, as call_rows.py's rows."""
        threads: dict[int, OpenCalls] = defaultdict(OpenCalls)
        for item in self:
            if isinstance(item, StackChanges):
                yield item.tid, threads[item.tid].follow(item.changes)
        for tid, calls in threads.items():
            yield tid, calls.finish(self._stacks[tid].instruction, self._stacks[tid].time)

    def calls(self) -> Iterator[Call]:
        """Each call as it ends, so callees come before their callers."""
        origin = self._execution.origin
        for tid, rows in self.rows():
            for label, depth, start, end, began, ended, earlier in ROW.iter_unpack(rows):
                binary, name = self.labels[label]
                yield Call(
                    tid,
                    depth,
                    binary,
                    name,
                    start - origin,
                    end - origin,
                    began,
                    ended,
                    bool(earlier),
                )

"""Sums a trace on several cores.

Workers take its chunks in turn. Each counts the edges of its own, and settles the calls that begin
and end within them. The first also follows what is left over from all, in order.
"""

import struct
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple, Protocol

from brstack.execution.costs.counter import EdgeCounter
from brstack.execution.costs.flow import Flow, Move
from brstack.execution.costs.open_calls import OpenCalls
from brstack.execution.costs.result import Costs, costs_of
from brstack.execution.replay import ThreadChoice
from brstack.formats.trace.packed import PackedRuns
from brstack.model.description import Description
from brstack.model.errors import FormatError
from brstack.model.events import Comm, Event, Exit, Fork, Lost, TraceError
from brstack.model.runs import CODE_32, RunBatch
from brstack.stream.pieces import Cutter
from brstack.symbols.blocks import ProcessImages
from brstack.symbols.spaces import AddressSpaces
from brstack.util.workers import fork_map, usable_cores

# Each worker decodes the program's code for itself, so more would mostly add memory.
_MOST_WORKERS = 4
# The clock and the move of stack.pxd's Step.
_STEP = struct.Struct("=Q36xB3x")


class TraceSource(Protocol):
    """What is needed of a `Trace`."""

    name: str

    @property
    def description(self) -> Description: ...

    def address_spaces(self) -> AddressSpaces: ...

    def packed_events(self, wants: Callable[[int], bool]) -> Iterator[Event]: ...


class _Thread(NamedTuple):
    pid: int
    tid: int
    is_32_bit: bool


class _Stretch(NamedTuple):
    """One thread ran between two readings of a worker's clock, and these steps were left over."""

    thread: _Thread
    steps: bytes
    first: int
    last: int


def sum_costs(
    trace: TraceSource,
    spaces: AddressSpaces,
    choice: ThreadChoice,
    reopen: Callable[[], TraceSource] | None = None,
) -> Costs:
    """Only a trace file that `reopen` can open again is shared among cores."""
    workers = min(usable_cores(), _MOST_WORKERS) if reopen else 1

    def help_with(number: int) -> Iterator[list[list[_Stretch]] | Costs]:
        """Gives the stretches of each chunk's PackedRuns, and at last the costs."""
        if not number or not reopen:
            return
        own = reopen()
        worker = _Worker(own, own.address_spaces(), choice.tid)
        done: list[list[_Stretch]] = []
        for event in own.packed_events(lambda chunk: chunk % workers == number):
            if not isinstance(event, PackedRuns):
                worker.flow.apply(event)
                continue
            if done and not event.first:
                yield done
                done = []
            if event.decoder:
                done.append(worker.count(event))
        yield done
        yield worker.costs()

    with fork_map(help_with, workers) as helpers:
        worker = _Worker(trace, spaces, choice.tid)
        threads = _Threads(worker, choice)
        left_over = [chain.from_iterable(_lists(helper)) for helper in helpers]
        for event in trace.packed_events(lambda chunk: chunk % workers == 0):
            if isinstance(event, PackedRuns) and not event.decoder:
                stretches = next(left_over[event.chunk % workers], None)
                if stretches is None:
                    raise FormatError(f"{trace.name} changed while it was read")
                threads.follow(stretches)
            elif isinstance(event, RunBatch):
                threads.follow(worker.count(event))
            else:
                threads.apply(event)
        threads.close()
        costs = worker.costs()
        for item in chain(*helpers):
            if isinstance(item, Costs):
                costs.add(item)
    for flaw in costs.flaws:
        choice.note_error(flaw)
    choice.conclude()
    return costs


def _lists(items: Iterator[list[list[_Stretch]] | Costs]) -> Iterator[list[list[_Stretch]]]:
    return (item for item in items if isinstance(item, list))


class _Worker:
    """Counts batches of runs, whatever came before them."""

    def __init__(self, trace: TraceSource, spaces: AddressSpaces, tid: int | None) -> None:
        self.flow = Flow(ProcessImages(spaces, trace.description.arch))
        self._tid = tid
        self._counter = EdgeCounter(self.flow)
        self._cutter = Cutter()
        self._thread: tuple[int, int, bool] | None = None
        self._first = 0
        self._stretches: list[_Stretch] = []

    def count(self, batch: RunBatch) -> list[_Stretch]:
        self._stretches = []
        if isinstance(batch, PackedRuns):
            self._counter.count_packed(batch, self._takes)
        else:
            for piece in self._cutter.cut(batch):
                if self._takes(piece.pid, piece.tid, piece.flags):
                    self._counter.count_piece(piece)
        self._end_stretch()
        return self._stretches

    def renumbered(self, stretch: _Stretch) -> bytearray:
        self._counter.enter(self.flow.images.table(stretch.thread.pid, stretch.thread.is_32_bit))
        return self._counter.renumbered(stretch.steps)

    def costs(self) -> Costs:
        self._counter.finish()
        return costs_of(self.flow)

    def _takes(self, pid: int, tid: int, flags: int) -> bool:
        thread = pid, tid, bool(flags & CODE_32)
        if thread != self._thread:
            self._end_stretch()
            self._thread = thread
            self._counter.enter(self.flow.images.table(pid, thread[2]))
        return self._tid in (None, tid)

    def _end_stretch(self) -> None:
        if self._thread:
            steps, clock = self._counter.take_left_over(), self._counter.clock
            self._stretches.append(_Stretch(_Thread(*self._thread), steps, self._first, clock))
            self._thread, self._first = None, clock


class _Threads:
    """Each thread's whole stack."""

    def __init__(self, worker: _Worker, choice: ThreadChoice) -> None:
        self._worker, self._choice = worker, choice
        self._stacks: dict[int, OpenCalls] = {}
        # A mapping may be announced just after the first branch into it. So each thread's latest
        # step waits until the thread runs on.
        self._held: dict[int, _Stretch] = {}

    def follow(self, stretches: list[_Stretch]) -> None:
        for stretch in stretches:
            thread, steps, first, last = stretch
            if not self._choice.takes(thread.tid):
                continue
            self._choice.counts[thread.tid] += (last - first) % 2**64
            self._release(thread.tid)
            newest = steps[-_STEP.size :]
            if newest and (fields := _STEP.unpack(newest))[1] != Move.CHARGE:
                self._held[thread.tid] = _Stretch(thread, newest, fields[0], last)
                stretch = _Stretch(thread, steps[: -_STEP.size], first, fields[0])
            self._follow(stretch)

    def apply(self, event: Event) -> None:
        if isinstance(event, Lost | TraceError):
            if self._choice.tid in (None, event.tid):
                text = "the thread ran unrecorded" if isinstance(event, Lost) else event.message
                self._choice.note_error(text)
            if stack := self._release(event.tid):
                stack.lose_track()
        elif isinstance(event, Exit | Fork) or (isinstance(event, Comm) and event.is_exec):
            self._end(event.tid)
        is_new_process = isinstance(event, Fork) and event.pid != event.parent_pid
        if isinstance(event, Fork) and is_new_process and (own := self._release(event.parent_tid)):
            self._stacks[event.tid] = own.forked()
        self._worker.flow.apply(event)

    def close(self) -> None:
        for tid in list(self._stacks):
            self._end(tid)

    def _follow(self, stretch: _Stretch) -> None:
        if (tid := stretch.thread.tid) not in self._stacks:
            self._stacks[tid] = OpenCalls(self._worker.flow)
        steps = self._worker.renumbered(stretch)
        self._stacks[tid].follow_stretch(steps, stretch.first, stretch.last)

    def _release(self, tid: int) -> OpenCalls | None:
        if held := self._held.pop(tid, None):
            self._follow(held)
        return self._stacks.get(tid)

    def _end(self, tid: int) -> None:
        if stack := self._release(tid):
            stack.close()
            del self._stacks[tid]

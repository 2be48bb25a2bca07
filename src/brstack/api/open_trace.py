"""Opens a complete trace, for its instructions, calls and layers."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from brstack.api.open import Recording
from brstack.execution.ahead import ExecutionAhead
from brstack.execution.backtrace import BacktraceFrame
from brstack.execution.endings import Endings, ProcessEnd
from brstack.execution.replay import EVERYTHING, Execution, ThreadChoice
from brstack.execution.tail import tail
from brstack.formats.detect import DEFAULT_TRACE, ThreadReader
from brstack.formats.trace.index import Index
from brstack.formats.trace.reader import TraceReader
from brstack.model.errors import BrstackError, FormatError, UsageError
from brstack.model.events import Event
from brstack.symbols.blocks import ProcessImages
from brstack.symbols.options import DEFAULT_OPTIONS, SymbolOptions
from brstack.util.workers import usable_cores

if TYPE_CHECKING:
    from array import array

    import pyarrow

    from brstack.execution.calls import Call
    from brstack.execution.layers import Layer
    from brstack.outputs.table import Report

_REMEDY = "record one with `brstack trace -- COMMAND`"
# A range that starts further from the end than this is found by counting from the start.
_LONGEST_TAIL = 1_000_000
_WORTH_SHARING = 2_000_000


class Trace(Recording):
    """A recording that holds every branch.

    `tid` is by default the first thread that ran. `within` is a range of its instructions,
    counted from 0, or if negative from the end: `range(-20, 0)` is the last 20, and then the
    default is the thread that crashed. What cannot be decoded is left out, with a warning.
    """

    _WANTS_TRACE = True

    def __init__(
        self, path: str | os.PathLike[str], symbols: SymbolOptions = DEFAULT_OPTIONS
    ) -> None:
        if path != "-" and not os.path.exists(path):
            raise BrstackError(f"there is no {os.fspath(path)}: name a trace with -i, or {_REMEDY}")
        super().__init__(path, symbols._replace(parameters=True))
        if not self.description.is_trace:
            self.close()
            if self.description.undecoded:
                raise FormatError(f"{self.name} {self.description.undecoded}")
            raise FormatError(f"{self.name} has only samples, and is not a trace: {_REMEDY}")

    def count(self, tid: int | None = None) -> int:
        """How many instructions a thread executed, or by default all of them."""
        return sum(self.counts(ThreadChoice(self.name, tid, takes_all=True)).values())

    def threads(self) -> dict[int, int]:
        """Each thread's id, with the number of its instructions."""
        return self.counts(ThreadChoice(self.name, takes_all=True))

    def addresses(
        self, tid: int | None = None, within: range = EVERYTHING
    ) -> Iterator["array[int]"]:
        """The address of each executed instruction, some thousands at a time."""
        from brstack.outputs.traces.insns import address_arrays

        return address_arrays(self.execution(ThreadChoice(self.name, tid), within))

    def calls(self, tid: int | None = None, within: range = EVERYTHING) -> Iterator["Call"]:
        """Each call as it ends, so callees come before their callers."""
        from brstack.execution.calls import CallStacks

        return CallStacks(self.execution(ThreadChoice(self.name, tid), within)).calls()

    def calls_to_arrow(
        self, tid: int | None = None, within: range = EVERYTHING
    ) -> "pyarrow.RecordBatchReader":
        """A stream of rows with the fields of `calls`. Without `within`, it takes all threads."""
        from brstack.outputs.traces.call_table import call_table

        return call_table(self.execution(self._all_unless(tid, within), within))

    def call_summary(
        self,
        function: str | None = None,
        tid: int | None = None,
        within: range = EVERYTHING,
        *,
        sort: str | None = None,
        limit: int | None = 20,
    ) -> "Report":
        """What `calls --summary` prints, or with a function, `calls --function`."""
        from brstack.outputs.traces.call_summary import call_summary

        execution = self._shared_execution(self._all_unless(tid, within), within)
        return call_summary(execution, function, sort, limit)

    def endings(self) -> list[ProcessEnd]:
        """How each process ended, in the order that they did."""
        index = self._index
        pids = {pid for chunk in index.chunks.values() for pid in chunk.pids} if index else ()
        return self._endings(pids, [each.tid for each in index.killed] if index else ()).ends

    def crashes(self) -> list[ProcessEnd]:
        """The processes that crashed, and then the command if another signal killed it."""
        return self._crashes().notable

    def backtrace(self, tid: int | None = None, before: int | None = None) -> list[BacktraceFrame]:
        """A thread's call stack at its end, or `before` an instruction. Innermost first."""
        return self.last_words(ThreadChoice(self.name, tid), before)[1]

    def last_words(
        self, choice: ThreadChoice, before: int | None = None
    ) -> tuple[ProcessEnd | None, list[BacktraceFrame]]:
        """How a thread's process ended, and its backtrace. It prefers the thread that crashed."""
        from brstack.execution.calls import CallStacks

        if index := self._index:
            for tid in [*(each.tid for each in index.crashes), *index.threads]:
                choice.prefer(tid)
        endings = self._crashes(choice.tid)
        for end in endings.notable:
            choice.prefer(end.tid)
        frames = endings.backtrace(choice.tid or 0) if before is None else []
        if not frames:
            within = EVERYTHING if before is None else range(0, before)
            stacks = CallStacks(self._shared_execution(choice, within), has_changes=False)
            for _ in stacks:
                pass
            frames = stacks.backtrace(choice.tid or 0)
        return None if before else endings.end_of(choice.tid or 0), frames

    def layers(self, tid: int | None = None, within: range = EVERYTHING) -> list["Layer"]:
        """The layers that `export ctf` writes. Each has a number of `units`, and yields them."""
        from brstack.execution.layers import instruction_layer, layers_from

        return list(
            layers_from(instruction_layer(self.execution(ThreadChoice(self.name, tid), within)))
        )

    def packed_events(self, wants: Callable[[int], bool]) -> Iterator[Event]:
        """Of a trace file, runs come as PackedRuns, and `wants` picks its chunks by number."""
        reader = self.reader
        events = reader.events(wants) if isinstance(reader, TraceReader) else reader.events()
        return self._while_intact(events)

    def execution(self, choice: ThreadChoice, within: range = EVERYTHING) -> Execution:
        if within.step != 1 or not (within.start < within.stop or within.stop < 0 <= within.start):
            raise UsageError("a range of instructions must run upwards, by ones")
        if min(within.start, within.stop) < 0:
            return self._from_end(choice, within)
        return Execution(self.events_of(choice), self.process_images(), choice, within)

    def events_of(self, choice: ThreadChoice) -> Iterator[Event]:
        """The events, perhaps without the runs of threads that are not chosen."""
        reader = self.reader
        if isinstance(reader, ThreadReader):
            return self._while_intact(reader.events(choice.takes))
        return self._while_intact(reader.events())

    def process_images(self) -> ProcessImages:
        is_hardware = isinstance(self.reader, ThreadReader)
        return ProcessImages(self.address_spaces(), self.description.arch, is_hardware)

    def counts(self, choice: ThreadChoice, within: range = EVERYTHING) -> dict[int, int]:
        if isinstance(self.reader, ThreadReader) and within == EVERYTHING:
            choice.counts.update(self.reader.count(choice.takes, choice.note_error))
            self._source.check_intact()
            choice.conclude()
        else:
            execution = self.execution(choice, within)
            within = execution.within
            for _ in execution:
                pass
        chosen = [tid for tid in choice.seen if choice.takes(tid)]
        return {
            tid: len(range(within.start, min(choice.counts[tid], within.stop))) for tid in chosen
        }

    @property
    def _index(self) -> Index | None:
        return self.reader.index if isinstance(self.reader, TraceReader) else None

    def _shared_execution(self, choice: ThreadChoice, within: range) -> Execution:
        """For following calls. Most of a long trace's replay is done on another core."""
        chunks = self._index.chunks.values() if self._index else ()
        is_long = sum(chunk.branches.total() for chunk in chunks) > _WORTH_SHARING
        if is_long and within == EVERYTHING and usable_cores() > 1:
            return ExecutionAhead(self.events_of(choice), self.process_images(), choice)
        return self.execution(choice, within)

    def _all_unless(self, tid: int | None, within: range) -> ThreadChoice:
        """A range is of one thread's instructions."""
        return ThreadChoice(self.name, tid, takes_all=within == EVERYTHING)

    def _near_end(
        self, pids: Collection[int], tids: Collection[int], branches: int
    ) -> Iterator[Event]:
        if isinstance(self.reader, TraceReader):
            return self._while_intact(self.reader.events_near_end(pids, tids, branches))
        return iter(())

    def _endings(self, pids: Collection[int], tids: Collection[int]) -> Endings:
        images = self.process_images()
        endings = Endings(images)
        for event in self._near_end(pids, tids, 1):
            images.apply(event)
            endings.apply(event)
        return endings

    def _crashes(self, tid: int | None = None) -> Endings:
        """With `tid`, it looks at that thread's process in place of those that crashed."""
        index = self._index
        threads = {each.tid: each.pid for each in index.crashes} if index else {}
        if index and tid is not None and (pid := index.threads.get(tid)):
            threads = {tid: pid} | {each.tid: pid for each in index.killed if each.pid == pid}
        return self._endings(threads.values(), threads)

    def _from_end(self, choice: ThreadChoice, within: range) -> Execution:
        """Counts the instructions first, if it can then of only the end of the trace."""
        if choice.takes_all and choice.tid is None:
            raise UsageError("a range that is counted from the end needs one thread: give --tid")
        for killed in self._index.crashes if self._index else ():
            choice.prefer(killed.tid)
        stop = None if within.stop in (0, EVERYTHING.stop) else within.stop
        kept: list[Event] = []
        if is_near := -_LONGEST_TAIL <= within.start < 0 and (stop or 0) <= 0:
            branches = 2 - 2 * within.start  # an interrupt is a branch with no instruction
            kept = tail(self._last_branches(choice, branches), choice.takes, branches)
            choice.require_thread()
        counting = ThreadChoice(self.name, choice.tid)
        for _ in Execution(
            kept if is_near else self.events_of(counting), self.process_images(), counting
        ):
            pass
        total = counting.counts.total()
        chosen = range(total)[within.start : stop]
        if not chosen:
            raise UsageError("the range holds none of the thread's instructions")
        chosen = chosen if stop else range(chosen.start, EVERYTHING.stop)
        events = kept if is_near else self.events_of(choice)
        return Execution(events, self.process_images(), choice, chosen, total * (within.start < 0))

    def _last_branches(self, choice: ThreadChoice, branches: int) -> Iterable[Event]:
        if not (index := self._index):
            return self.events_of(choice)
        threads = index.threads
        tids = list(filter(choice.takes, threads))
        return self._near_end([threads[tid] for tid in tids], tids, branches)


def open_trace(
    path: str | os.PathLike[str] = DEFAULT_TRACE, symbols: SymbolOptions = DEFAULT_OPTIONS
) -> Trace:
    """Opens a trace file, an LLDB bundle, or a perf.data that holds Intel PT."""
    return Trace(path, symbols)

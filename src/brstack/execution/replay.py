"""Replays a trace against the program's code, to find the instructions between its branches."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from brstack.execution.endings import Endings, NamedSignal, ProcessEnd
from brstack.execution.span_table import SpanTable
from brstack.model.errors import FormatError, UsageError, warn
from brstack.model.events import Comm, Ending, Event, Lost, Signal, TraceError
from brstack.model.runs import HEADER, STARTS, STOPS, RunBatch
from brstack.stream.gaps import bridge_gaps
from brstack.stream.pieces import Cutter, Piece
from brstack.symbols.blocks import ProcessImages

EVERYTHING = range(2**63)
_MOST_LISTED = 8


class ThreadChoice:
    """Which of a trace's threads a command wants.

    One thread, by default the first that ran; or all. It notes what else it has seen.
    """

    def __init__(self, name: str, tid: int | None = None, takes_all: bool = False) -> None:
        self.tid, self.takes_all = tid, takes_all
        self.seen: dict[int, None] = {}
        # Instructions so far, by thread.
        self.counts: Counter[int] = Counter()
        self._name = name
        self._is_given = tid is not None
        self._errors = 0
        self._first_error = ""

    def takes(self, tid: int) -> bool:
        self.seen[tid] = None
        self.prefer(tid)
        return self.tid is None or tid == self.tid

    def prefer(self, tid: int) -> None:
        """Takes this thread in place of the first, unless one was given."""
        if self.tid is None and not self.takes_all:
            self.tid = tid

    def note_error(self, message: str) -> None:
        self._errors += 1
        self._first_error = self._first_error or message

    def require_thread(self) -> None:
        if self.tid is not None and self.tid not in self.seen:
            raise UsageError(
                f"thread {self.tid} was not traced in {self._name}; "
                f"give --tid one of these: {_listed(self.seen) or '(there are none)'}"
            )

    def conclude(self) -> None:
        """Raises or warns, once the trace has been read."""
        self.require_thread()
        if self._errors and not self.counts.total():
            raise FormatError(f"no instruction of {self._name} is known: {self._first_error}")
        if self._errors:
            more = f" (and {self._errors - 1:,} more errors)" if self._errors > 1 else ""
            warn(f"instructions are missing from {self._name}: {self._first_error}{more}")
        elif not self.counts.total():
            warn(f"{self._name} has no instructions" + self._is_given * f" of thread {self.tid}")
        others = [tid for tid in self.seen if tid != self.tid]
        if others and not self._is_given and not self.takes_all:
            warn(f"this is thread {self.tid}; choose another with --tid: {_listed(others)}")


def _listed(tids: Iterable[int]) -> str:
    words = list(map(str, tids))
    more = len(words) - _MOST_LISTED
    return ", ".join(words[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


class ExecutedPiece(NamedTuple):
    """The instructions that a thread ran during one piece of its trace.

    `numbers` are its spans'. Its first instruction is its thread's number `first`, from 0.
    """

    piece: Piece
    numbers: bytes
    first: int


class Execution:
    """What the chosen threads of a trace executed, in order. All outputs of traces start here.

    It yields executed pieces, errors, and the names of programs that begin. `within` is a range of
    each thread's instructions, and outputs number them from `origin`.
    """

    # If set, it is told in passing of signals to those threads, their deaths, and any crash.
    on_signal: Callable[[NamedSignal | ProcessEnd], None] | None = None

    def __init__(
        self,
        events: Iterable[Event],
        images: ProcessImages,
        choice: ThreadChoice,
        within: range = EVERYTHING,
        origin: int = 0,
    ) -> None:
        self.images, self.choice, self.within, self.origin = images, choice, within, origin
        self.table = SpanTable(images)
        self.spans = self.table.spans
        self._events = events

    def without_gaps(self) -> "Execution":
        """The same instructions in fewer pieces, for an output that shows no gaps."""
        events = bridge_gaps(self._events)
        return Execution(events, self.images, self.choice, self.within, self.origin)

    def __iter__(self) -> Iterator[ExecutedPiece | TraceError | Comm]:
        cutter, choice, endings = Cutter(), self.choice, Endings(self.images)
        # Each chosen process's latest chosen thread.
        threads: dict[int, int] = {}
        for event in self._events:
            if isinstance(event, RunBatch):
                for piece in cutter.cut(event):
                    if self.on_signal:
                        endings.follow(piece)
                    if choice.takes(piece.tid):
                        threads[piece.pid] = piece.tid
                        if steps := self._steps(piece):
                            yield steps
                if choice.tid is not None and choice.counts[choice.tid] > self.within.stop:
                    break
                continue
            self.images.apply(event)
            if isinstance(event, Signal | Ending):
                self._tell(event, endings, threads)
            if isinstance(event, Lost) and event.tid in choice.seen:
                event = TraceError(*event[:3], 0, "the thread ran unrecorded")
            if isinstance(event, TraceError) and choice.takes(event.tid):
                choice.note_error(event.message)
                if self._has_reached(event.tid):
                    yield event
            elif isinstance(event, Comm) and event.is_exec:
                yield event
        choice.conclude()
        most = max(choice.counts.values(), default=0)
        if self.within.start and most <= self.within.start:
            raise UsageError(f"the range starts after the last of {most:,} instructions")

    def _tell(self, event: Signal | Ending, endings: Endings, threads: dict[int, int]) -> None:
        if not self.on_signal:
            return
        endings.apply(event)
        shown = self.choice.counts
        if isinstance(event, Signal):
            if event.tid in shown and self._has_reached(event.tid):
                self.on_signal(endings.named(event))
            return
        end, tid = endings.ends.pop(), threads.pop(event.pid, None)
        if tid is None and end.has_crashed:
            tid = self.choice.tid  # such as a shell, whose command has crashed
        if end.signal and tid is not None and tid in shown and self._has_reached(tid):
            self.on_signal(end._replace(cause=None) if end.tid in shown else end)

    def _has_reached(self, tid: int) -> bool:
        return self.within.start <= self.choice.counts[tid] <= self.within.stop

    def _steps(self, piece: Piece) -> ExecutedPiece | None:
        numbers, first = self.table.numbers(piece), self.choice.counts[piece.tid]
        while self.table.flawed:
            self.choice.note_error(self.table.flawed.pop(0).error)
        self.choice.counts[piece.tid] = last = first + self.table.count(numbers)
        if not numbers and not piece.start:
            return None
        if self.within.start <= first and last <= self.within.stop:
            return ExecutedPiece(piece, numbers, first)
        low, high = max(first, self.within.start), min(last, self.within.stop)
        return (
            self._clipped(ExecutedPiece(piece, numbers, first), low, high) if low < high else None
        )

    def _clipped(self, steps: ExecutedPiece, low: int, high: int) -> ExecutedPiece:
        piece, numbers, first = steps
        head, before_head = self.table.locate(numbers, low - first)
        tail, before_tail = self.table.locate(numbers, high - 1 - first)
        kept = memoryview(bytearray(numbers)).cast("I")[head : tail + 1]
        kept[-1] = self.table.add(self.spans[kept[-1]].part(0, high - first - before_tail))
        kept[0] = self.table.add(self.spans[kept[0]].part(low - first - before_head, 2**32))
        headers = bytearray()
        for *fields, start, count, _, _ in HEADER.iter_unpack(piece.headers):
            if start + count >= head and start <= tail:
                size = start + count - max(start, head)
                headers += HEADER.pack(*fields, max(start - head, 0), size, 0, 0)
        flags = piece.flags & ~(STARTS * (low > first) | STOPS * (high == self.within.stop))
        piece = piece._replace(flags=flags, start=self.spans[kept[0]].start, headers=headers)
        return ExecutedPiece(piece, kept.tobytes(), low)

"""Writes call timelines as Perfetto's protocol buffers: one track and one sequence a thread."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from brstack.execution.calls import CallStacks, StackChanges
from brstack.execution.replay import Execution
from brstack.model.errors import UsageError
from brstack.model.events import TraceError
from brstack.outputs.protobuf import field
from brstack.outputs.traces.changes import SlicePackets
from brstack.util.text import printable

Axis = Literal["time", "instructions"]
MOST_SLICES = 20_000_000

# The numbers of fields in perfetto_trace.proto: TracePacket's, and then TrackEvent's.
_TIMESTAMP, _SEQUENCE, _EVENT, _INTERNED, _FLAGS, _DEFAULTS, _TRACK = 8, 10, 11, 12, 13, 59, 60
_TYPE, _NAME_ID, _TRACK_ID, _NAME = 9, 10, 11, 23
_BEGIN, _END, _INSTANT = 1, 2, 3
_STATE_CLEARED, _NEEDS_STATE = 1, 2


def _packet(sequence: int, *fields: bytes) -> bytes:
    return field(1, field(_SEQUENCE, sequence), *fields)


def _event(sequence: int, kind: int, *fields: bytes) -> bytes:
    event = field(_EVENT, field(_TYPE, kind), *fields)
    return field(_SEQUENCE, sequence) + field(_FLAGS, _NEEDS_STATE) + event


class _Thread:
    def __init__(self, sequence: int, pid: int, packets: SlicePackets) -> None:
        self.sequence, self.pid, self.packets = sequence, pid, packets
        self.moment = 0


class Timeline:
    """Writes an execution's calls as a Perfetto trace.

    With no `axis`, it is time if the trace has timestamps. One instruction shows as 1 ns.
    """

    def __init__(
        self, execution: Execution, write: Callable[[bytes], object], axis: Axis | None = None
    ) -> None:
        self.axis = axis
        self.slices = 0
        self._spaces, self._stacks = execution.images.spaces, CallStacks(execution)
        self._write = write
        self._threads: dict[int, _Thread] = {}

    def write_all(self, most_slices: int = MOST_SLICES) -> None:
        for item in self._stacks:
            if isinstance(item, StackChanges):
                self._add(item)
            elif item.tid in self._threads:
                self._mark(item)
            if self.slices > most_slices:
                raise UsageError(
                    f"that is over {most_slices:,} calls, more than Perfetto can open: take fewer "
                    "with --tid and --range (such as `0:100M`), or raise --max-events"
                )
        for tid, thread in self._threads.items():
            self._write(thread.packets.finish(thread.moment) + self._track(tid, thread))

    def _add(self, item: StackChanges) -> None:
        self.axis = self.axis or ("time" if item.time else "instructions")
        if self.axis == "time" and not item.time and not self._threads:
            raise UsageError("this trace has no timestamps: use --axis instructions")
        thread = self._threads.get(item.tid) or self._begin(item.pid, item.tid)
        before = thread.packets.slices
        self._write(thread.packets.format(item.changes))
        self.slices += thread.packets.slices - before
        thread.moment = item.time if self.axis == "time" else item.instruction

    def _mark(self, error: TraceError) -> None:
        thread, name = self._threads[error.tid], field(_NAME, printable(error.message))
        event = _event(thread.sequence, _INSTANT, name)
        self._write(field(1, field(_TIMESTAMP, thread.moment), event))

    def _begin(self, pid: int, tid: int) -> _Thread:
        sequence = len(self._threads) + 1
        beginning, ending = partial(self._beginning, sequence), _event(sequence, _END)
        thread = _Thread(sequence, pid, SlicePackets(beginning, ending, self.axis == "time"))
        self._threads[tid] = thread
        defaults = field(_DEFAULTS, field(_EVENT, field(_TRACK_ID, sequence)))
        self._write(_packet(sequence, field(_FLAGS, _STATE_CLEARED), defaults))
        self._write(self._track(tid, thread))
        return thread

    def _track(self, tid: int, thread: _Thread) -> bytes:
        """The process's and the thread's descriptors, with their present names."""
        pid, unit = thread.pid % 2**31, "" if self.axis == "time" else " (1 ns = 1 instruction)"
        names = [printable(self._spaces.comm(each)) for each in (thread.pid, tid)]
        process = field(3, field(1, pid), field(6, names[0] + unit))
        own = field(4, field(1, pid), field(2, tid % 2**31), field(5, names[1]))
        tracks = (1 << 32 | pid, process), (thread.sequence, own)
        return b"".join(
            _packet(thread.sequence, field(_TRACK, field(1, uuid), what)) for uuid, what in tracks
        )

    def _beginning(self, sequence: int, label: int, is_new: bool) -> bytes:
        binary, name = self._stacks.labels[label]
        name = f"{binary}`{name}" if name.startswith("0x") else name
        interned = field(_INTERNED, field(2, field(1, label + 1), field(2, name)))
        return _event(sequence, _BEGIN, field(_NAME_ID, label + 1)) + interned * is_new

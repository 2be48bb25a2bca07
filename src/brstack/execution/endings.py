"""Follows a trace's signals, to say how each process ended and at which instruction."""

from collections import Counter
from typing import NamedTuple

from brstack.execution.backtrace import BacktraceFrame, place_at, recorded_stack
from brstack.model.events import Backtrace, Comm, Ending, Event, Signal
from brstack.model.runs import ENTRY, RunBatch
from brstack.model.signals import CRASHES, code_name, is_fault, most_notable, signal_name
from brstack.stream.pieces import Cutter, Piece
from brstack.symbols.blocks import ProcessImage, ProcessImages
from brstack.symbols.space import Space
from brstack.util.text import printable


class NamedSignal(NamedTuple):
    """A signal that a thread got, and where it was then.

    `code` names siginfo's `si_code`, and `address` is its `si_addr`. For a fault, `instruction` is
    the text of the one at `place`, which did not run. If there is no code there, it is that of
    the branch at `came_from`.
    """

    tid: int
    number: int
    name: str
    code: str
    is_fault: bool
    address: int | None
    sender: int | None
    place: BacktraceFrame
    instruction: str
    came_from: BacktraceFrame | None = None

    @property
    def cause(self) -> str:
        """The signal, without its place."""
        facts = [
            self.code,
            "" if self.address is None else f"address {self.address:#x}",
            "" if self.sender is None else f"sent by pid {self.sender}",
        ]
        return self.name + any(facts) * f" ({', '.join(filter(None, facts))})"

    def __str__(self) -> str:
        if self.came_from:
            way = f"`{self.instruction}` in {self.came_from}"
            return f"{self.cause}: {way} went to {self.place}, which is not code"
        return f"{self.cause}{self.instruction and f': `{self.instruction}`'} in {self.place}"


class ProcessEnd(NamedTuple):
    """How a process ended: it exited with `status`, or was killed by `signal`.

    `cause` is that signal's arrival, which SIGKILL does not have.
    """

    pid: int
    command: str
    status: int | None
    signal: int | None
    dumped_core: bool
    cause: NamedSignal | None

    @property
    def has_crashed(self) -> bool:
        return self.signal in CRASHES

    @property
    def tid(self) -> int:
        """The thread that got the signal, or else the first."""
        return self.cause.tid if self.cause else self.pid

    @property
    def verdict(self) -> str:
        if self.signal is None:
            return f"exited with status {self.status}"
        return f"was killed by {signal_name(self.signal)}" + self.dumped_core * " (core dumped)"

    def __str__(self) -> str:
        who = f"pid {self.pid}" + (self.tid != self.pid) * f", thread {self.tid}"
        how = f"was killed by {self.cause}" if self.cause else self.verdict
        return f"{printable(self.command)} ({who}) {how}"


class Endings:
    """Names the signals and endings among a trace's events. `images` must be kept up to date."""

    def __init__(self, images: ProcessImages) -> None:
        self.ends: list[ProcessEnd] = []
        # How many of each signal arrived, by name.
        self.signals: Counter[str] = Counter()
        self._command = 0
        self._pids: dict[int, int] = {}
        self._backtraces: dict[int, tuple[Space, Backtrace]] = {}
        self._images, self._cutter = images, Cutter()
        # Each thread's latest branch.
        self._branches: dict[int, tuple[int, int]] = {}
        # By pid and number, the latest signal and the branch before it.
        self._latest: dict[int, dict[int, tuple[Signal, tuple[int, int] | None]]] = {}

    @property
    def notable(self) -> list[ProcessEnd]:
        ranked = [(end.pid, end.signal or 0, end) for end in self.ends]
        return most_notable(ranked, self._command)

    def apply(self, event: Event) -> None:
        if isinstance(event, RunBatch):
            for piece in self._cutter.cut(event):
                self.follow(piece)
        elif isinstance(event, Comm):
            self._command = self._command or event.pid
        elif isinstance(event, Backtrace):
            self._backtraces[event.tid] = self._images.spaces.of(event.pid), event
        elif isinstance(event, Signal):
            self.signals[signal_name(event.number)] += 1
            arrival = event, self._branches.get(event.tid)
            self._latest.setdefault(event.pid, {})[event.number] = arrival
        elif isinstance(event, Ending):
            fatal = self._latest.pop(event.pid, {}).get(event.signal)
            command = self._images.spaces.comm(event.pid)
            status, signal = (None, event.signal) if event.signal else (event.status, None)
            cause = self._named(*fatal) if fatal else None
            self.ends.append(
                ProcessEnd(event.pid, command, status, signal, event.dumped_core, cause)
            )

    def follow(self, piece: Piece) -> None:
        """In place of `apply`, for runs that have been cut already."""
        self._pids[piece.tid] = piece.pid
        if piece.entries:
            self._branches[piece.tid] = ENTRY.unpack(piece.entries[-ENTRY.size :])[:2]

    def end_of(self, tid: int) -> ProcessEnd | None:
        """That of a thread's process."""
        pid = self._pids.get(tid, tid)
        return next((end for end in reversed(self.ends) if end.pid == pid), None)

    def backtrace(self, tid: int) -> list[BacktraceFrame]:
        """Empty unless the recorder unwound the thread's stack as it was killed."""
        return recorded_stack(*self._backtraces[tid]) if tid in self._backtraces else []

    def named(self, signal: Signal) -> NamedSignal:
        """For the signal that has just come."""
        return self._named(signal, self._branches.get(signal.tid))

    def _named(self, signal: Signal, branch: tuple[int, int] | None) -> NamedSignal:
        space, faulted = self._images.spaces.of(signal.pid), is_fault(signal)
        instruction, came_from = (
            instruction_text(self._images.table(signal.pid), signal.ip) if faulted else "",
            None,
        )
        is_data = signal.address == signal.ip and signal_name(signal.number) == "SIGSEGV"
        if faulted and branch and branch[1] == signal.ip and (is_data or not space.find(signal.ip)):
            instruction, came_from = (
                instruction_text(self._images.table(signal.pid), branch[0]),
                place_at(space, branch[0]),
            )
        return NamedSignal(
            signal.tid,
            signal.number,
            signal_name(signal.number),
            code_name(signal),
            faulted,
            signal.address,
            signal.sender,
            place_at(space, signal.ip),
            instruction,
            came_from,
        )


def instruction_text(table: ProcessImage, address: int) -> str:
    """Empty if there is no instruction at the address."""
    block = table.block(address)
    return table.decoder.text(block.code[: block.sizes[0]], address) if block else ""

"""What an engine is asked to do, and where it sends the result."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from brstack.model.description import BASIC_FIELDS
from brstack.model.events import Event
from brstack.model.filters import BranchFilter

if TYPE_CHECKING:
    from brstack.formats.background import Background
    from brstack.stream.accuracy import AccuracyMeter
    from brstack.stream.logged import LoggedRuns

# Branches in a stack, where no hardware decides it.
DEFAULT_DEPTH = 32

_Path = str | os.PathLike[str]


class Request(NamedTuple):
    """What the user asked to record, in the form that every engine takes.

    With `pids` or `all_cpus`, the command is not recorded: it only sets the duration.

    With neither `period` nor `frequency`, the engine samples at its default frequency. `complete`
    asks for a trace of every branch instead of samples. The fields from `sysroot` on are the
    emulator engine's.
    """

    command: tuple[str, ...] = ()
    branch_filter: BranchFilter = BranchFilter.ANY
    period: int | None = None
    frequency: int | None = None
    depth: int | None = None
    pids: tuple[int, ...] = ()
    all_cpus: bool = False
    event: str | None = None
    duration: float | None = None
    complete: bool = False
    # Whether the descendants of the command, or of `pids`, are recorded too.
    inherit: bool = True
    # Whether the command starts with address randomisation off.
    fixed_addresses: bool = False
    # Whether each sample has a call chain.
    call_graph: bool = False
    sysroot: str | None = None
    kernel: str | None = None
    copies: tuple[str, ...] = ()
    kernel_arguments: str = ""

    @property
    def is_attached(self) -> bool:
        """Such processes may have another view of the files than ours, and other rights."""
        return bool(self.pids or self.all_cpus)

    @property
    def fields(self) -> frozenset[str]:
        """What its samples are to hold, as a SampledEvent names them."""
        optional = {"cpu": self.all_cpus, "callchain": self.call_graph}
        return BASIC_FIELDS.union(name for name, is_wanted in optional.items() if is_wanted)

    def emulated(
        self, sysroot: _Path | None, kernel: _Path | None, copies: Iterable[_Path], append: str
    ) -> "Request":
        return self._replace(
            sysroot=None if sysroot is None else os.fspath(sysroot),
            kernel=None if kernel is None else os.fspath(kernel),
            copies=tuple(os.fspath(path) for path in copies),
            kernel_arguments=append,
        )


class Sink(Protocol):
    """Takes an engine's events. A sink that can take no more raises OSError."""

    @property
    def background(self) -> "Background | None":
        """What does its slow work, if anything does."""

    def write(self, event: Event) -> None: ...

    def end_round(self) -> None:
        """Promises that no later event is older than those before the previous round's end."""


class SampleSink(Sink, Protocol):
    @property
    def meter(self) -> "AccuracyMeter":
        """What judges the samples that it has taken. Bursts ask it how many more are needed."""


class TraceSink(Sink, Protocol):
    """A sink for a complete trace."""

    def write_logged(self, runs: "LoggedRuns") -> None:
        """As `write`, for runs that have not been made into a batch."""


Notify = Callable[[str], None]

"""Chooses which samples a report counts, and says what each sample adds to its branches."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from brstack.model.description import SampledEvent
from brstack.model.runs import ABSENT
from brstack.profile.counts import SOURCE, SOURCE_BINARY, TARGET, TARGET_BINARY
from brstack.profile.grouping import SAMPLE_KEYS, Value
from brstack.profile.symbolizer import Numbering, Symbolizer
from brstack.symbols.spaces import AddressSpaces
from brstack.util.rows import Rows
from brstack.util.text import printable


class Only(NamedTuple):
    """Limits a report to some samples, or to branches with an end in some binaries or functions.

    An empty collection allows all. `dsos` are file names, with or without their folder.
    """

    events: Collection[str] = ()
    comms: Collection[str] = ()
    pids: Collection[int] = ()
    tids: Collection[int] = ()
    dsos: Collection[str] = ()
    functions: Collection[str] = ()

    @property
    def picks_samples(self) -> bool:
        return bool(self.events or self.comms or self.pids or self.tids)

    def flags(self, traces: Rows, places: Symbolizer) -> Rows | None:
        """Which traces are wanted, or None if all are."""
        if not self.dsos and not self.functions:
            return None

        def wanted(binary: int, symbol: int) -> bool:
            image = places.image(binary)
            if self.dsos and image.path not in self.dsos and image.short_name not in self.dsos:
                return False
            return not self.functions or places.symbol_name(binary, symbol) in self.functions

        ends = traces.select(SOURCE_BINARY, SOURCE), traces.select(TARGET_BINARY, TARGET)
        return Rows.join(*(places.locate(end).select(0, 1).map(wanted) for end in ends))

    def traces(self, traces: Rows, places: Symbolizer) -> Rows:
        flags = self.flags(traces, places)
        return traces if flags is None else traces.where(flags)


EVERYTHING = Only()


class Contexts:
    """A TraceCounter's `context_of`. `values[n]` holds the sort keys' values for context n."""

    def __init__(
        self,
        keys: Sequence[str],
        only: Only,
        events: Sequence[SampledEvent],
        spaces: AddressSpaces,
    ) -> None:
        self._keys = [key for key in keys if key in SAMPLE_KEYS]
        self._only = only
        self._events = events
        self._spaces = spaces
        self._numbers: Numbering[tuple[Value, ...]] = Numbering()
        self.values: list[dict[str, Value]] = []

    def __call__(self, event: int, pid: int, tid: int, cpu: int) -> int | None:
        name = self._events[event].name if event < len(self._events) else "?"
        comm = self._spaces.comm(tid)
        for allowed, value in zip(self._only, (name, comm, pid, tid), strict=False):
            if allowed and value not in allowed:
                return None
        known: dict[str, Value] = {
            "event": printable(name),
            "comm": printable(comm),
            "pid": printable(f"{tid}:{comm}"),
            "tgid": printable(f"{pid}:{self._spaces.comm(pid)}"),
            "cpu": None if cpu == ABSENT else cpu,
        }
        number = self._numbers(tuple(known[key] for key in self._keys))
        if number == len(self.values):
            self.values.append(known)
        return number

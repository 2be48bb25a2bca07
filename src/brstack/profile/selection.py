"""Chooses which samples a report counts, and says what each sample adds to its branches."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from brstack.model.description import SampledEvent
from brstack.model.errors import warn
from brstack.model.runs import ABSENT
from brstack.profile.counts import SOURCE, TARGET
from brstack.profile.grouping import Value
from brstack.profile.symbolizer import Symbolizer
from brstack.symbols.spaces import AddressSpaces
from brstack.util.rows import Rows
from brstack.util.text import printable

_LISTED = 12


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

    def wants(self, symbolizer: Symbolizer, binary: int, symbol: int) -> bool:
        """Whether a function is one of the `functions`, in one of the `dsos`."""
        image = symbolizer.image(binary)
        if self.dsos and image.path not in self.dsos and image.short_name not in self.dsos:
            return False
        names = symbolizer.spellings(binary, symbol) if self.functions else set()
        return not self.functions or not names.isdisjoint(self.functions)

    def flags(self, edges: Rows, symbolizer: Symbolizer) -> Rows | None:
        """Which edges are wanted, or None if all are."""
        if not self.dsos and not self.functions:
            return None
        ends = (symbolizer.locate(edges[end])["binary", "symbol"] for end in (SOURCE, TARGET))
        return Rows.join(*(end.map(partial(self.wants, symbolizer)) for end in ends))

    def edges(self, edges: Rows, symbolizer: Symbolizer) -> Rows:
        flags = self.flags(edges, symbolizer)
        return edges if flags is None else edges.where(flags)

    def warn_of_misses(self, samples: int, symbolizer: Symbolizer) -> None:
        """A mistyped name would otherwise look like code that never ran."""
        if self.picks_samples and not samples:
            choices = zip(("event", "command", "pid", "tid"), self, strict=False)
            wanted = (f"{kind} {' or '.join(map(str, each))}" for kind, each in choices if each)
            warn(f"no sample has the {' and the '.join(wanted)}")
        elif self.dsos:
            images = [symbolizer.image(number) for number in range(len(symbolizer.binaries))]
            names = dict.fromkeys(image.short_name for image in images[1:])
            known = {name for image in images for name in (image.path, image.short_name)}
            listed = ", ".join(list(names)[:_LISTED]) + (", ..." if len(names) > _LISTED else "")
            for name in (name for name in self.dsos if name not in known):
                warn(f"no branch is in a binary named {name!r}; there are {listed or 'none'}")


EVERYTHING = Only()


def sample_contexts(
    keys: Sequence[str], only: Only, events: Sequence[SampledEvent], spaces: AddressSpaces
) -> Callable[[int, int, int, int], tuple[Value, ...] | None]:
    """A `Counting.context_of` that gives a sample's values for the sort keys, if it is wanted."""

    def context_of(event: int, pid: int, tid: int, cpu: int) -> tuple[Value, ...] | None:
        name = events[event].name if event < len(events) else "?"
        comm = spaces.comm(tid)
        choices = (only.events, name), (only.comms, comm), (only.pids, pid), (only.tids, tid)
        if any(allowed and value not in allowed for allowed, value in choices):
            return None
        known: dict[str, Value] = {
            "event": printable(name),
            "comm": printable(comm),
            "pid": printable(f"{tid}:{comm}"),
            "tgid": printable(f"{pid}:{spaces.comm(pid)}"),
            "cpu": None if cpu == ABSENT else cpu,
        }
        return tuple(known[key] for key in keys if key in known)

    return context_of

"""Finds where two traces part."""

from collections.abc import Iterator

from brstack.api.open_trace import Trace
from brstack.api.paths import Path
from brstack.execution.parting.compare import Parting, first_parting
from brstack.execution.parting.keys import BranchKeys
from brstack.execution.parting.sides import OwnSide, ReceivedSide, Stretch, sent
from brstack.execution.replay import ThreadChoice
from brstack.model.errors import UsageError
from brstack.model.events import Event
from brstack.profile.selection import EVERYTHING, Only
from brstack.symbols.options import DEFAULT_OPTIONS, SymbolOptions
from brstack.util.workers import fork_map, usable_cores


def first_difference(
    first: Path,
    second: Path,
    *,
    tids: tuple[int, int] | None = None,
    only: Only = EVERYTHING,
    symbols: SymbolOptions = DEFAULT_OPTIONS,
) -> Parting:
    """Does what `brstack diff --first` does. `tids` are by default each trace's first thread.

    `only` may have `dsos` and `functions`. With neither, it takes all but libc and the loader.
    """
    if only.picks_samples:
        raise UsageError("give `tids` to choose the threads, and `only` to choose the code")
    with Trace(first, symbols) as a, Trace(second, symbols) as b:
        own, other = map(ThreadChoice, (a.name, b.name), tids or (None, None))
        keys, workers = BranchKeys(only.dsos, only.functions), min(usable_cores(), 2)

        def replay_second(worker: int) -> Iterator[Stretch | Event]:
            if worker == workers - 1:
                yield from sent(b.events_of(other), b.process_images(), other, keys)

        with fork_map(replay_second, workers) as results:
            one = OwnSide(a.events_of(own), a.process_images(), own, keys)
            parting = first_parting(one, ReceivedSide(results[-1], b.process_images()))
    if parting.branch is None and not parting.alike:
        raise UsageError("neither thread took a branch in the chosen code: check --dsos and --tid")
    return parting

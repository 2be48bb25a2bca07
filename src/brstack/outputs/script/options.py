"""What `script` is asked to print."""

from typing import NamedTuple

from brstack.outputs.script.fields import Fields


class ScriptOptions(NamedTuple):
    """Which samples `script` prints, and how.

    An empty selection takes everything. `times` holds the first and last time of each span.
    """

    fields: Fields = Fields()
    pids: frozenset[int] = frozenset()
    tids: frozenset[int] = frozenset()
    comms: frozenset[str] = frozenset()
    cpus: frozenset[int] = frozenset()
    times: tuple[tuple[int, int], ...] = ()
    shown_events: tuple[type, ...] = ()
    nanoseconds: bool = False
    call_chains: bool = True
    max_stack: int = 127
    inlined_frames: bool = False
    full_source_paths: bool = False

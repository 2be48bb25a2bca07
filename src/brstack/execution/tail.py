"""Keeps the end of one thread's trace, so that its last instructions need no replay of the rest."""

from collections import deque
from collections.abc import Callable, Iterable
from heapq import merge
from operator import itemgetter

from brstack.model.events import Event, Lost, Signal, TraceError
from brstack.model.runs import RunBatch
from brstack.stream.pieces import Cutter


def tail(events: Iterable[Event], takes: Callable[[int], bool], branches: int) -> list[Event]:
    """The runs of at least so many of the thread's last branches, and the events that they need."""
    cutter, held = Cutter(), 0
    lasting: list[tuple[int, Event, int]] = []
    # Each event's place in the trace, the event, and its number of branches.
    recent: deque[tuple[int, Event, int]] = deque()
    for place, event in enumerate(events):
        if isinstance(event, RunBatch):
            for piece in cutter.cut(event):
                if takes(piece.tid):
                    runs = RunBatch(piece.headers, bytes(piece.entries))
                    recent.append((place, runs, piece.entry_count))
                    held += piece.entry_count
        elif isinstance(event, Signal | Lost | TraceError):
            recent.append((place, event, 0))
        else:
            lasting.append((place, event, 0))
        while recent and held - recent[0][2] >= branches:
            held -= recent.popleft()[2]
    return [event for _, event, _ in merge(lasting, recent, key=itemgetter(0))]

"""Tells a recording's readers when generated code took the place of other code."""

import heapq
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from operator import add

from brstack.model.events import Event, Mapping
from brstack.model.runs import ENTRY, HEADER, HEADER_FIELDS, RunBatch
from brstack.symbols.generated import JITDUMP_PATH, Reuse, perf_map_path
from brstack.symbols.images import Images

_FIRST, _WIDTH = HEADER_FIELDS.index("first"), len(HEADER_FIELDS)
# A time, a layer, a pid, an address and a size.
_Due = list[tuple[int, int, int, int, int]]


def with_reuses(events: Iterable[Event], images: Images) -> Iterator[Event]:
    """Puts each `Reuse` among the samples by its time, which must be of the same clock."""
    embedded, seen = images.embedded, set()
    due: _Due = []
    for event in events:
        if isinstance(event, Mapping) and event.pid not in seen:
            path = perf_map_path(event.pid)
            if JITDUMP_PATH.fullmatch(event.path):
                embedded.jitdump_paths[path] = event.path
            if path in embedded.jitdump_paths or path in embedded.generated:
                seen.add(event.pid)
                embedded.timed.add(path)
                for number, layer in enumerate(images.generated(path).layers[1:], 1):
                    for each in layer:
                        heapq.heappush(due, (each.time, number, event.pid, each.start, each.size))
        if due and isinstance(event, RunBatch) and len(event):
            yield from _divided(event, due)
        else:
            yield event


def _divided(batch: RunBatch, due: _Due) -> Iterator[Event]:
    done, total = 0, len(batch)
    while due and due[0][0] <= batch.header(total - 1).time:
        time, layer, pid, start, size = heapq.heappop(due)
        end = bisect_left(range(total - 1), time, done, key=lambda run: batch.header(run).time)
        if done < end:
            yield _part(batch, done, end)
        done = end
        yield Reuse(time, pid, pid, start, size, start, "//anon", generation=layer)
    yield _part(batch, done, total) if done else batch


def _part(batch: RunBatch, first: int, end: int) -> RunBatch:
    words = array("Q", bytes(batch.headers[first * HEADER.size : end * HEADER.size]))
    starts, counts = words[_FIRST::_WIDTH], words[_FIRST + 1 :: _WIDTH]
    low, high = min(starts), max(map(add, starts, counts))
    words[_FIRST::_WIDTH] = array("Q", [start - low for start in starts])
    access_size = len(batch.accesses) // len(batch)
    return RunBatch(
        words.tobytes(),
        batch.entries[low * ENTRY.size : high * ENTRY.size],
        batch.chains,
        batch.counters[8 * low : 8 * high],
        batch.accesses[first * access_size : end * access_size],
    )

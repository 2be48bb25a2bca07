"""Decodes a recording's buffers together, in step with its mappings and context switches."""

import mmap
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from brstack.formats.intel_pt.flow import NEVER, Chunk, FlowDecoder, Thread
from brstack.formats.intel_pt.settings import Settings
from brstack.formats.intel_pt.steps import StepCache
from brstack.model.description import Description, SampledEvent
from brstack.model.events import Event, SideBand, TraceError
from brstack.model.filters import BranchFilter
from brstack.model.runs import ABSENT, CONTIGUOUS, MODE_USER, STARTS, STOPS, TRACED, Run, RunBatch
from brstack.symbols.blocks import ProcessImages
from brstack.symbols.options import SymbolOptions
from brstack.symbols.spaces import AddressSpaces
from brstack.util.workers import fork_map, usable_cores

_CHUNK = 1 << 20
_BYTES_A_WORKER = 4 << 20
Takes = Callable[[int], bool]


def traced_event(levels: BranchFilter) -> SampledEvent:
    name = "branches" if BranchFilter.K in levels else "branches:u"
    return SampledEvent(name, BranchFilter.ANY | BranchFilter.SAVE_TYPE | levels)


class Extent(NamedTuple):
    """Some of a buffer, in a file. `loss` says why it does not follow on from the one before.

    `reference` is a reading of the whole time-stamp counter from about its time, or 0.
    """

    file: mmap.mmap
    start: int
    size: int
    loss: str = ""
    reference: int = 0


class Buffer(NamedTuple):
    """One processor's or one thread's packets. From each of `times` on, one of `threads` ran."""

    extents: Sequence[Extent]
    times: Sequence[int]
    threads: Sequence[Thread | None]
    cpu: int = ABSENT

    @property
    def size(self) -> int:
        return sum(extent.size for extent in self.extents)

    def chunks(self, first: int) -> Iterator[Chunk]:
        offset = 0
        for file, start, size, loss, reference in self.extents:
            for at in range(max(first - offset, 0), size, _CHUNK):
                low, high = start + at, start + min(at + _CHUNK, size)
                yield Chunk(offset + at, file[low:high], "" if at else loss, reference)
                file.madvise(mmap.MADV_DONTNEED, low - low % mmap.PAGESIZE, high - low)
            offset += size


class PtReader:
    """Reads Intel PT, from perf.data or a bundle, as the events of a complete trace.

    `side_band` is in time order. Each of `threads` was traced, even if it ran no instruction.
    """

    def __init__(
        self,
        description: Description,
        symbols: SymbolOptions,
        settings: Settings,
        buffers: Sequence[Buffer],
        side_band: Sequence[SideBand],
        threads: Sequence[Thread] = (),
    ) -> None:
        self.description = description._replace(is_trace=True)
        self._symbols, self._settings = symbols, settings
        self._buffers, self._side_band, self._threads = buffers, side_band, threads

    def events(self, takes: Takes = lambda tid: True) -> Iterator[Event]:
        seen: set[int] = set()

        def noting(tid: int) -> bool:
            seen.add(tid)
            return takes(tid)

        yield from self._decode(noting, None)
        flags = MODE_USER | CONTIGUOUS | TRACED | STARTS | STOPS
        for pid, tid in self._threads:
            if tid not in seen:
                yield RunBatch.from_runs([Run(pid=pid, tid=tid, period=0, flags=flags)])

    def count(self, takes: Takes, note_error: Callable[[str], None]) -> dict[int, int]:
        """Each core takes a share of every buffer, from one PSB to another."""
        size = sum(buffer.size for buffer in self._buffers)
        workers = max(1, min(usable_cores(), size // _BYTES_A_WORKER))
        if workers > 1:
            # Whoever comes first may be the chosen thread, and all workers must agree on that.
            next((event for event in self.events(takes) if isinstance(event, RunBatch)), None)
        total: Counter[int] = Counter()
        with fork_map(lambda share: [self._count_share(takes, share, workers)], workers) as results:
            for counts, errors in chain.from_iterable(results):
                total.update(counts)
                for message in errors:
                    note_error(message)
        tids = [*total, *(thread.tid for thread in self._threads)]
        return {tid: total[tid] for tid in tids if takes(tid)}

    def _count_share(self, takes: Takes, share: int, shares: int) -> tuple[Counter[int], list[str]]:
        counts: Counter[int] = Counter()

        def noting(tid: int) -> bool:
            counts[tid] += 0
            return takes(tid)

        events = self._decode(noting, counts, share, shares)
        return counts, [event.message for event in events if isinstance(event, TraceError)]

    def _decode(
        self, takes: Takes, counts: Counter[int] | None, share: int = 0, shares: int = 1
    ) -> Iterator[Event]:
        """With `counts`, it only adds to those, and makes no runs."""
        described, settings, steps = self.description, self._settings, StepCache(self._settings)
        spaces = AddressSpaces(described.build_ids, self._symbols, described.os_release)
        images, flows = ProcessImages(spaces, "x86_64"), []
        for buffer in self._buffers:
            only = buffer.threads[0] if len(buffer.threads) == 1 else None
            if not buffer.size or (only and not takes(only.tid)):
                continue
            first = buffer.size * share // shares
            stop = buffer.size * (share + 1) // shares
            chunks, schedule = buffer.chunks(first), _schedule(buffer, takes)
            flows.append(FlowDecoder(chunks, stop, steps, images, schedule, buffer.cpu, counts))
        # Between two of these times no mapping changes, and no thread moves to another processor.
        times = {event.time for event in self._side_band}
        times.update(time for buffer in self._buffers for time in buffer.times)
        waiting = iter(self._side_band)
        event = next(waiting, None)
        for until in [*sorted(times - {0}), NEVER] if settings.clock else [NEVER]:
            while event and event.time < until:
                images.apply(event)
                yield event
                event = next(waiting, None)
            for flow in flows:
                if flow.time < until:
                    yield from flow.advance(until)


def _schedule(buffer: Buffer, takes: Takes) -> Callable[[int], Thread | None]:
    def thread_at(time: int) -> Thread | None:
        thread = buffer.threads[max(bisect_right(buffer.times, time) - 1, 0)]
        return thread if thread and takes(thread.tid) else None

    return thread_at


class Switch(NamedTuple):
    """A context switch: a thread went onto a processor, or came off it."""

    time: int
    thread: Thread
    is_out: bool


def schedule_of(switches: Sequence[Switch]) -> tuple[list[int], list[Thread | None]]:
    """A processor's times and threads. A thread that is switched out must have been running."""
    times: list[int] = [0]
    threads: list[Thread | None] = [None]
    for time, thread, is_out in sorted(switches, key=lambda switch: switch.time):
        if is_out and threads[-1] is None:
            threads[-1] = thread
        times.append(time)
        threads.append(None if is_out else thread)
    return times, threads

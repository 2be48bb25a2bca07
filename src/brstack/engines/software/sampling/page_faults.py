"""Measures the time that a process has spent faulting in the code cache's pages.

That can be most of a new process's first burst. Were it charged, young processes would seem to take
far fewer branches than old ones.
"""

import time
from functools import cache

from brstack.engines.common import libc
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.segment import READ_ONLY, SharedSegment
from brstack.engines.software.tracing.task import TracedSpace

_TRIALS, _TRIAL_SIZE = 3, 32 * layout.PAGE


def take_time(tid: int, space: TracedSpace) -> float:
    """The nanoseconds since this was last asked."""
    arena = space.arena
    assert arena
    before = arena.counted_pages
    arena.counted_pages = space.code.memory.present_pages(tid, arena.base, arena.base + arena.end)
    return max(arena.counted_pages - before, 0) * _fault_ns()


@cache
def _fault_ns() -> float:
    """We take the same faults ourselves, in a second mapping of a segment."""
    segment = SharedSegment(_TRIAL_SIZE)
    libc.view(segment.address, _TRIAL_SIZE)[:] = bytes(_TRIAL_SIZE)
    times = []
    for _ in range(_TRIALS):
        address = libc.shmat(segment.id, 0, READ_ONLY)
        first_bytes = libc.view(address, _TRIAL_SIZE)[:: layout.PAGE]
        start = time.thread_time_ns()
        first_bytes.tobytes()
        times.append((time.thread_time_ns() - start) / len(first_bytes))
        libc.munmap(address, _TRIAL_SIZE)
    return min(times)

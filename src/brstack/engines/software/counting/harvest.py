"""Decides when threads' counters are added up.

That costs time by the page, and a later thread or process can as well count on in the same area. So
an area is emptied only when it is no longer needed, or is to be used with another cache.
"""

import itertools
from typing import NamedTuple
from weakref import ref

from brstack.engines.common.counter import CountSink
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.view import CacheView
from brstack.engines.software.counting.counting_cache import CountingCache
from brstack.engines.software.counting.totals import Totals
from brstack.engines.software.tracing.cache_manager import CacheMaker
from brstack.engines.software.tracing.identity import Identity
from brstack.model.events import KERNEL_PID

# Counters count against a limit on address space. A thread's take about this fraction at most.
_SHARE_OF_LIMIT = 64


class _Use(NamedTuple):
    area: ThreadArea
    totals: Totals
    view: ref[CacheView]
    cache: ref[CountingCache]

    @property
    def is_over(self) -> bool:
        cache = self.cache()
        return self.view() is None and not (cache and cache.is_spare(self.area.segment))


class Harvest(CacheMaker):
    """Makes the caches of a count, and sees that all their counters reach the sink."""

    def __init__(self, sink: CountSink) -> None:
        self._sink = sink
        self._pids = itertools.count(KERNEL_PID - 1, -1)
        # By their made-up processes, the caches whose sums are yet to be written.
        self._caches: dict[int, tuple[ref[CountingCache], Totals]] = {}
        # By their addresses, the areas that may hold counts.
        self._uses: dict[int, _Use] = {}

    def thread_size(self, identity: Identity) -> int:
        counters = layout.MOST_COUNTERS
        while counters > layout.FEWEST_COUNTERS and identity.address_limit is not None:
            if layout.counting_thread_size(counters) * _SHARE_OF_LIMIT <= identity.address_limit:
                break
            counters //= 2
        return layout.counting_thread_size(counters)

    def new_cache(self, thread_size: int) -> CountingCache:
        cache = CountingCache(thread_size, next(self._pids), self._sink)
        self._caches[cache.pid] = ref(cache), cache.totals
        return cache

    def note_use(self, area: ThreadArea, view: CacheView, cache: CountingCache) -> None:
        """A thread is about to count there."""
        earlier = self._uses.get(area.address)
        if earlier and earlier.totals is not cache.totals:
            self._take(earlier)
        self._uses[area.address] = _Use(area, cache.totals, ref(view), ref(cache))

    def sweep(self, is_last: bool) -> None:
        """Lets go of the areas, and of the full caches, that nothing uses any more."""
        gone = [pid for pid, (cache, _) in self._caches.items() if is_last or cache() is None]
        for use in list(self._uses.values()):
            if is_last or use.cache() is None or use.is_over:
                self._take(use)
        for pid in gone:
            self._sink.write_counts(self._caches.pop(pid)[1].counts(pid))

    def _take(self, use: _Use) -> None:
        use.totals.take_area(use.area.address)
        del self._uses[use.area.address]

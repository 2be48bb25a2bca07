"""The mode of `count`: threads stay in the cache, as in exact mode, and keep no log."""

from brstack.engines.common.counter import CountSink
from brstack.engines.software.backend import Registers
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.cache.view import CacheView
from brstack.engines.software.counting.counting_cache import CountingCache
from brstack.engines.software.counting.harvest import Harvest
from brstack.engines.software.counting.thread_counts import ThreadCounts
from brstack.engines.software.sampling.thread_log import NEVER
from brstack.engines.software.tracing.continuous import Continuous
from brstack.engines.software.tracing.task import Task

_SWEEP_NS = 50_000_000


class Counting(Continuous):
    def __init__(self, sink: CountSink) -> None:
        self._sink, self.harvest = sink, Harvest(sink)
        self._next_sweep = 0

    def begin(self, task: Task, view: CacheView, area: ThreadArea, registers: Registers) -> None:
        assert task.space and isinstance(view.cache, CountingCache)
        if not isinstance(task.log, ThreadCounts):
            task.log = ThreadCounts(task.pid, view, area, task.space.code.memory, self._sink)
        self.harvest.note_use(area, view, view.cache)
        task.log.enter(view.cache.totals, registers)
        area[Slot.BUDGET], area[Slot.LONGEST], area[Slot.STAMP] = NEVER, 0, 0
        area[Slot.MAY_CALL] = area[Slot.COUNTS] = True
        area[Slot.TO_PAIRS] = view.cache.totals.pairs.start

    def end(self, task: Task) -> None:
        if isinstance(task.log, ThreadCounts):
            task.log.finish()

    def tick(self, now: int) -> int:
        if now >= self._next_sweep:
            self._next_sweep = now + _SWEEP_NS
            self.harvest.sweep(is_last=False)
        return NEVER

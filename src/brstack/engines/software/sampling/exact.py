"""Exact mode: threads stay in the cache, and every N-th taken branch ends a sample."""

from brstack.engines.common.output import Output
from brstack.engines.software.backend import Registers
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.cache.view import CacheView
from brstack.engines.software.sampling.clock import Clock
from brstack.engines.software.sampling.thread_log import (
    NEVER,
    CompleteLog,
    LogSource,
    SampledLog,
    Sampling,
)
from brstack.engines.software.tracing.continuous import Continuous
from brstack.engines.software.tracing.task import Task

# A thread sees that it must leave the cache only when it has taken about so many branches.
_MOST_LAPPED = 1 << 14


class Exact(Continuous):
    """The mode of `-c N` and of `trace`."""

    def __init__(self, sampling: Sampling | None, clock: Clock, output: Output) -> None:
        """Without `sampling`, it keeps a complete trace."""
        self._sampling, self._clock, self._output = sampling, clock, output

    def begin(self, task: Task, view: CacheView, area: ThreadArea, registers: Registers) -> None:
        if task.log is None:
            assert task.space
            source = LogSource(
                task.ids, view, area, self._clock, self._output, task.space.code, registers.sp
            )
            task.log = SampledLog(source, self._sampling) if self._sampling else CompleteLog(source)
        task.log.resume_at(registers.next_pc)
        area[Slot.BUDGET] = area[Slot.LATE_BUDGET] = NEVER
        area[Slot.LONGEST] = area[Slot.STAMP] = 0
        area[Slot.MAY_CALL], area[Slot.MOST_LAPPED] = True, _MOST_LAPPED

    def end(self, task: Task) -> None:
        pass

    def tick(self, now: int) -> int:
        return NEVER

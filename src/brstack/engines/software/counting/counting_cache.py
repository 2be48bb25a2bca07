"""A cache whose code counts its branches."""

from brstack.engines.common.counter import CountSink
from brstack.engines.software.cache.code_cache import CodeCache
from brstack.engines.software.cache.counter_table import CounterTable
from brstack.engines.software.cache.source import Module
from brstack.engines.software.counting.totals import Totals
from brstack.model.counts import Alias


class CountingCache(CodeCache):
    """Its processes' counts are summed by place.

    The sink is told of a made-up process, `pid`, which has each module's code at its places.
    """

    def __init__(self, thread_size: int, pid: int, sink: CountSink) -> None:
        table = CounterTable(thread_size)
        super().__init__(thread_size, table)
        self.totals = Totals(table)
        self.pid, self._sink = pid, sink
        self._named: set[int] = set()

    @property
    def has_room(self) -> bool:
        return super().has_room and self.translator.counters.has_room

    def note_module(self, pid: int, module: Module, start: int, end: int) -> None:
        if module.is_private or module.number not in self._named:
            self._named.add(module.number)
            self._sink.write_alias(Alias(pid, start, end, self.pid, module.place_of(start)))

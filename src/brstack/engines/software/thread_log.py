"""Carries one thread's log, through a sampler, to the output."""

import struct
import time
from typing import NamedTuple

from brstack.engines.software.cache import layout
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.cache import Cache
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.cache.log import LogReader
from brstack.engines.software.clock import Clock
from brstack.engines.software.output import Output
from brstack.model.branch import Branch
from brstack.model.filters import BranchFilter
from brstack.model.runs import MODE_USER, Run, RunBatch
from brstack.stream.sample import Sampler, needs_every_branch

NEVER = 1 << 62
# Leaving out fewer entries than this between samples saves nothing.
_WORTH_SKIPPING = 32


class Sampling(NamedTuple):
    branch_filter: BranchFilter
    depth: int
    period: int
    phase: int = 0
    # How many branches a sample stands for, if not `period`.
    weight: int = 0


class ThreadLog:
    def __init__(
        self,
        ids: tuple[int, int],
        cache: Cache,
        area: ThreadArea,
        sampling: Sampling,
        clock: Clock,
        output: Output,
    ) -> None:
        self._cache, self._area, self._clock, self._output = cache, area, clock, output
        header = RunBatch.from_runs([Run(time.monotonic_ns(), *ids, flags=MODE_USER)]).headers
        self.reader = LogReader(bytes(header), sampling.phase)
        self._sampler = Sampler(*sampling)
        skip = sampling.period - sampling.depth
        keeps_all = needs_every_branch(sampling.branch_filter) or skip < _WORTH_SKIPPING
        area[Slot.PERIOD], area[Slot.SKIP] = (NEVER, 0) if keeps_all else (sampling.period, skip)
        area[Slot.FIRST] = sampling.phase
        cache.forget_calls(area)

    @property
    def backlog(self) -> int:
        return self._area[Slot.HEAD] - self._area[Slot.TAIL]

    def drain(self) -> None:
        """Empties the outbox. The thread may be running."""
        area, sites = self._area, self._cache.translator.sites
        head, tail = area[Slot.HEAD], area[Slot.TAIL]
        if head != tail:
            self.reader.not_before(self._output.earliest)
            outbox = area.address + layout.OUTBOX
            runs = self.reader.read_outbox(outbox, tail, head, sites, self._clock.reading())
            area[Slot.TAIL] = head
            self._feed(runs)

    def collect(self, log_end: int) -> None:
        """Takes all that a thread has logged, once it has been taken out of the cache."""
        self.drain()
        start = max(self._area.signed(Slot.START), -layout.GS_BASE)
        count = max(min(log_end, layout.LOG_SLACK * layout.ENTRY_SIZE) - start, 0)
        self._read_log(min(start, 0), self._area[Slot.FIRST], count // layout.ENTRY_SIZE)

    def add(self, branch: Branch) -> None:
        """Logs a branch that the thread took outside the cache."""
        site = self._cache.translator.add_site(*branch)
        self._area.write(0, struct.pack("QQ", site, branch.target))
        self._read_log(0, self.reader.position, 1)

    def mark_gap(self) -> None:
        self._sampler.mark_gap()

    def flush(self) -> bool:
        """Returns whether there were any samples to write."""
        samples = self._sampler.take()
        if len(samples):
            self._output.write(samples)
        return bool(len(samples))

    def _read_log(self, offset: int, first: int, count: int) -> None:
        self.reader.not_before(time.monotonic_ns())
        sites = self._cache.translator.sites
        self._feed(self.reader.read_log(self._area.address + offset, first, count, sites))
        self._area[Slot.FIRST] = self.reader.position

    def _feed(self, runs: RunBatch) -> None:
        fed = 0
        while (fed := self._sampler.feed(runs, fed)) < len(runs):
            self.flush()

"""Carries one thread's log to the output: through a sampler, or whole."""

import random
import struct
import time
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from brstack.engines.common.output import Output
from brstack.engines.software.backend import Registers, state_translation, syscalls
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.cache.view import CacheView
from brstack.engines.software.sampling.clock import Clock
from brstack.engines.software.sampling.log_reader import LogReader
from brstack.model.branch import Branch
from brstack.model.filters import BranchFilter
from brstack.model.runs import CONTIGUOUS, MODE_USER, STARTS, STOPS, TRACED, Run, RunBatch
from brstack.stream.logged import LoggedRuns, expanded
from brstack.stream.sample import Sampler, needs_every_branch

if TYPE_CHECKING:
    from brstack.engines.software.tracing.codemap import CodeMap

NEVER = 1 << 62
# Leaving out fewer entries than this between samples saves nothing.
_WORTH_SKIPPING = 32


class Sampling(NamedTuple):
    branch_filter: BranchFilter
    depth: int
    period: int
    phase: int = 0
    has_stacks: bool = False


class LogSource(NamedTuple):
    ids: tuple[int, int]
    view: CacheView
    area: ThreadArea
    clock: Clock
    output: Output
    code: "CodeMap"
    # The thread's stack pointer, as it first enters the cache.
    stack_pointer: int


class ThreadLog(ABC):
    """The supervisor's end of one thread's log."""

    def __init__(self, source: LogSource, flags: int, first: int) -> None:
        ids, self._view, self._area, self._clock, self._output = source[:5]
        self._model = Run(time.monotonic_ns(), *ids, flags=flags)
        self.reader = LogReader(bytes(RunBatch.from_runs([self._model]).headers), first)
        # The next instruction that the thread will run, while that is known.
        self.pc: int | None = None
        self._area[Slot.PERIOD], self._area[Slot.SKIP], self._area[Slot.FIRST] = NEVER, 0, first
        self._area.forget_calls()

    @property
    def backlog(self) -> int:
        return self._area[Slot.HEAD] - self._area[Slot.TAIL]

    @property
    def _tables(self) -> tuple[bytearray, bytes]:
        return self._view.cache.translator.sites, self._view.origins

    def drain(self, most: int = layout.RING_SIZE) -> None:
        """Takes about `most` bytes from the ring buffer. The thread may be running."""
        area, backlog = self._area, self.backlog
        if 0 < backlog <= layout.RING_SIZE:
            self.reader.not_before(self._output.earliest)
            ring, clock = area.address + layout.RING, self._clock.reading()
            size = min(backlog, most)
            runs, tail = self.reader.read_ring(ring, area[Slot.TAIL], size, self._tables, clock)
            self._feed_ring(runs)
            area[Slot.TAIL] = tail

    def collect(self, log_end: int) -> None:
        """Takes all that a thread has logged, once it has been taken out of the cache."""
        self.drain()
        start, count = self._unpublished(log_end)
        self._read_log(start, self._area[Slot.FIRST], count)

    def take_out(self, departure: state_translation.Departure, registers: Registers) -> None:
        """The thread has been taken out of the cache."""
        self.collect(departure.log_end)
        self.pc = registers.pc

    def not_before(self, time: int) -> None:
        self.reader.not_before(time)

    def unwind(self) -> None:
        """The thread is waiting, because it could not unwind its own stack."""
        return

    def add(self, branch: Branch) -> None:
        """Logs a branch that the thread took outside the cache."""
        site = self._view.cache.translator.add_site(branch.source, branch.flags)
        self._area.write(0, struct.pack("I4xQ", site, branch.target))
        self._read_log(0, self.reader.position, 1)

    def resume_at(self, pc: int) -> None:
        """The thread is about to enter the cache."""
        self.pc = None

    def return_from_handler(self) -> None:
        """The thread is waiting to call sigreturn."""
        self.collect(-layout.THREAD_BASE)

    @abstractmethod
    def mark_gap(self) -> None: ...

    def flush(self) -> bool:
        """Writes out what is being held. Returns whether there was any."""
        return False

    @abstractmethod
    def _feed(self, logged: LoggedRuns) -> None: ...

    def _feed_ring(self, logged: LoggedRuns) -> None:
        self._feed(logged)

    def _unpublished(self, log_end: int) -> tuple[int, int]:
        """Where those entries start, and how many there are."""
        start = max(self._area.signed(Slot.START), -layout.THREAD_BASE)
        size = max(min(log_end, layout.LOG_SLACK * layout.ENTRY_SIZE) - start, 0)
        return min(start, 0), size // layout.ENTRY_SIZE

    def _read_log(self, offset: int, first: int, count: int) -> None:
        self.reader.not_before(time.monotonic_ns())
        self._feed(self.reader.read_log(self._area.address + offset, first, count, self._tables))
        self._area[Slot.FIRST] = self.reader.position


class SampledLog(ThreadLog):
    def __init__(self, source: LogSource, sampling: Sampling) -> None:
        super().__init__(source, MODE_USER, sampling.phase)
        branch_filter, depth, period, phase, has_stacks = sampling
        if not needs_every_branch(branch_filter) and period - depth >= _WORTH_SKIPPING:
            self._area[Slot.PERIOD] = self.reader.period = period
            self._area[Slot.SKIP] = self.reader.skip = period - depth
        self._stacks = None
        if has_stacks:
            from brstack.engines.software.sampling.stacks import SampledStacks

            self._stacks = SampledStacks(source, self.reader)
        chains = self._stacks.chains if self._stacks else None
        self._sampler = Sampler(branch_filter, depth, period, phase, chains)

    def take_out(self, departure: state_translation.Departure, registers: Registers) -> None:
        if self._stacks and self._is_sampling:
            self.drain()
            self._stacks.add_stopped(registers, self._unpublished(departure.log_end)[1])
        super().take_out(departure, registers)

    def unwind(self) -> None:
        if self._stacks and not self._stacks.let_retry():
            self.drain()
            self._stacks.add_waiting()

    def return_from_handler(self) -> None:
        super().return_from_handler()
        self.mark_gap()

    def mark_gap(self) -> None:
        self._sampler.mark_gap()

    def flush(self) -> bool:
        samples = self._sampler.take()
        if len(samples):
            self._output.write(samples)
        return bool(len(samples))

    @property
    def _is_sampling(self) -> bool:
        """Not so while a burst warms up."""
        return self._area.signed(Slot.BUDGET) <= self._area.signed(Slot.LATE_BUDGET)

    def _feed_ring(self, logged: LoggedRuns) -> None:
        if self._stacks:
            self._stacks.chains.add_stacks(self.reader.stacks)
        self._feed(logged)

    def _feed(self, logged: LoggedRuns) -> None:
        runs, fed = expanded(logged), 0
        while (fed := self._sampler.feed(runs, fed)) < len(runs):
            self.flush()


class BurstLog(SampledLog):
    """Holds its samples until the burst ends, when it is known how many of them to keep."""

    def __init__(
        self, source: LogSource, sampling: Sampling, period: int, weight: float, usual_share: float
    ) -> None:
        """Each branch stands for `weight`, and each sample that is written will for `period`."""
        super().__init__(source, sampling)
        self._sampler.most_bytes, self._usual_share = NEVER, usual_share
        self._period, self._branches_each = period, sampling.period * weight
        self._taken = self._written = 0

    @property
    def branches(self) -> float:
        """How many its samples stand for."""
        return (self._taken + self._sampler.count) * self._branches_each

    def collect(self, log_end: int) -> None:
        super().collect(log_end if self._is_sampling else -layout.THREAD_BASE)

    def flush(self) -> bool:
        """For samples that cannot wait, as their code is about to be unmapped."""
        return self.keep(self._usual_share)

    def keep(self, share: float) -> bool:
        wanted = max(int(share * self.branches / self._period + random.random()) - self._written, 0)
        self._taken += self._sampler.count
        self._sampler.resample(wanted, self._period, self._output.earliest)
        self._written += self._sampler.count
        return super().flush()


class CompleteLog(ThreadLog):
    """Passes on every branch, with the addresses at which the thread starts and stops."""

    def __init__(self, source: LogSource) -> None:
        super().__init__(source, MODE_USER | CONTIGUOUS | TRACED, 0)
        self._is_running = False
        # A sigreturn's own address and its target, until we know that the thread got to make it.
        self._returning: tuple[int, int] | None = None
        self._edge_time = 0
        # The latest time stamp since then, which must follow the return's gap.
        self._held_stamp = 0
        self._area[Slot.STAMPS_WAITS] = True

    def resume_at(self, pc: int) -> None:
        self._settle_return()
        self._start(pc)
        super().resume_at(pc)

    def return_from_handler(self) -> None:
        super().return_from_handler()
        self._settle_return()
        self._returning = self._area[Slot.PC], self._area[Slot.NEXT_PC]

    def mark_gap(self) -> None:
        self._settle_return()
        self._stop(self.pc)

    def _feed(self, logged: LoggedRuns) -> None:
        if logged.branches:
            self._settle_return(has_branched=True)
        if self._returning:
            self._held_stamp = self.reader.not_before(0)
        else:
            self._output.write_logged(logged)

    def _settle_return(self, has_branched: bool = False) -> None:
        returning, self._returning = self._returning, None
        if returning and (has_branched or self.pc != returning[0]):
            self._stop((returning[0] + len(syscalls.INSTRUCTION)) % 2**64)
            self._start(returning[1])
        if self._held_stamp:
            self._edge_time, self._held_stamp = self._held_stamp, 0
            self._write_edge(0)
        if not has_branched:  # branches that followed the return are older than now
            self._edge_time = self.reader.not_before(time.monotonic_ns())

    def _start(self, pc: int) -> None:
        if not self._is_running:
            self._is_running = True
            self._write_edge(STARTS, addr=pc)

    def _stop(self, pc: int | None) -> None:
        if self._is_running and pc is not None:
            self._write_edge(STOPS, ip=pc)
        self._is_running = False

    def _write_edge(self, flag: int, addr: int = 0, ip: int = 0) -> None:
        flags = self._model.flags | flag
        edge = self._model._replace(time=self._edge_time, flags=flags, addr=addr, ip=ip)
        self._output.write(RunBatch.from_runs([edge]))

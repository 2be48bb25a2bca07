"""Carries each thread's blocks, through a sampler or straight, to the sink."""

import time
from collections.abc import Callable

from brstack.engines import emulator
from brstack.engines.common.output import Output
from brstack.engines.common.request import DEFAULT_DEPTH, Request, Sink
from brstack.engines.emulator.blocks import BlockDecoder
from brstack.engines.emulator.follow import KERNEL, USER, Follower, FollowerSettings
from brstack.engines.emulator.log import MOST_THREADS, PluginLog, Ring, Word
from brstack.model.events import Event
from brstack.model.filters import BranchFilter
from brstack.model.runs import CONTIGUOUS, MODE_USER, TRACED, Run, RunBatch
from brstack.stream.sample import Sampler, needs_every_branch

_ROUND = 100_000_000


class SharedRecorder:
    """What the threads of one recording share: its log, decoded blocks, time and output."""

    def __init__(self, request: Request, machine: str, log: PluginLog, sink: Sink) -> None:
        event = emulator.describe(request)
        wanted = event.branch_filter
        self.log, self.output = log, Output(sink, request.complete)
        self.sees_kernel = BranchFilter.K in wanted
        self.is_trace = request.complete
        self.blocks = BlockDecoder(log.heap, machine, wanted, not self.is_trace)
        self.now = self._round_began = time.monotonic_ns()
        self._duration = request.duration
        self._deadline: int | None = None
        depth = request.depth or DEFAULT_DEPTH
        period = event.period or 1
        self._sampling = wanted & ~BranchFilter.PRIV, depth, period
        unwanted = 0 if self.is_trace or needs_every_branch(wanted) else max(period - depth, 0)
        levels = int(wanted) & (USER | KERNEL)
        self.follower_settings = FollowerSettings(
            log.heap, levels, machine == "aarch64", period, unwanted
        )

    @property
    def is_over(self) -> bool:
        """If so, the program runs on unrecorded."""
        return self.output.has_failed or (self._deadline is not None and self.now > self._deadline)

    def begin(self) -> None:
        if self._duration:
            self._deadline = time.monotonic_ns() + int(self._duration * 1e9)

    def tick(self) -> None:
        self.now = time.monotonic_ns()
        if self.now - self._round_began > _ROUND:
            self._round_began = self.now
            self.output.end_round(self.now)

    def new_sampler(self) -> Sampler | None:
        return None if self.is_trace else Sampler(*self._sampling)

    def finish(self) -> None:
        if self.log[Word.OVERFLOWED]:
            self.output.warn(
                f"part of the program ran unrecorded: it had more than {MOST_THREADS} threads "
                "at once, or QEMU translated more than 4 GB of blocks"
            )


class EmulatedThread:
    """One recorded thread: its follower, its sampler, and the way to the output.

    `on_new_block` gets each block's cell, start, size and area before the block is followed.
    """

    def __init__(
        self,
        recorder: SharedRecorder,
        pid: int,
        tid: int,
        on_new_block: Callable[["EmulatedThread", int, int, int, int], None],
    ) -> None:
        self.pid, self.tid = pid, tid
        self._recorder, self._on_new_block = recorder, on_new_block
        self._sampler = recorder.new_sampler()
        flags = MODE_USER if self._sampler else MODE_USER | CONTIGUOUS | TRACED
        deliver = self._sample if self._sampler else recorder.output.write
        template = Run(0, pid, tid, flags=flags)
        self.follower = Follower(recorder.follower_settings, template, self._decode, deliver)
        self.follower.time = recorder.now

    def read(self, ring: Ring, head: int) -> bool:
        """Follows a ring up to `head`. Returns True if it stopped before that, at a message."""
        self.follower.time = ring.time_of_unread(self._recorder.now) or self.follower.time
        return ring.read_blocks(head, self.follower.read)

    def write(self, event: Event) -> None:
        """Puts an event after all that this thread has done."""
        self.flush()
        self._recorder.output.write(event)

    def flush(self) -> None:
        self.follower.flush()
        self._write_samples()

    def stop(self) -> None:
        self.follower.stop()
        self._write_samples()

    def _decode(self, cell: int) -> None:
        self._on_new_block(self, cell, *self._recorder.blocks.decode(cell))

    def _sample(self, run: RunBatch) -> None:
        assert self._sampler
        self._sampler.feed(run)
        if self._sampler.is_full:
            self._write_samples()

    def _write_samples(self) -> None:
        if self._sampler and len(samples := self._sampler.take()):
            self._recorder.output.write(samples)

"""Lets several processes print one file, a batch each in turn.

Each follows the whole stream, so each knows the mappings. A byte that goes round a ring of pipes
says whose turn it is to write, which keeps the output in order.
"""

import contextlib
import os
import select
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import BinaryIO

from brstack.model.events import Event
from brstack.model.runs import RunBatch
from brstack.util.workers import fork_map

# A turn is so short that sleeping for it would cost more than it gains.
_POLLS_BEFORE_SLEEP = 2000


class _RingBrokenError(Exception):
    """Another process has stopped, and will report why."""


class OrderedWorker:
    """One process's place in the ring."""

    def __init__(self, number: int, ring: list[tuple[int, int]], output: BinaryIO) -> None:
        self._number, self._workers, self._output = number, len(ring), output
        self._batch, self._may_write = 0, number == 0
        self._receiver, self._sender = ring[number][0], ring[(number + 1) % len(ring)][1]
        # With only these two ends left open, the neighbours see it if this process stops.
        for descriptor in set(chain(*ring)) - {self._receiver, self._sender}:
            os.close(descriptor)
        self._poll = select.poll()
        self._poll.register(self._receiver, select.POLLIN)

    def wants(self, batch: int) -> bool:
        """Whether this process prints that batch, and whatever comes just before it."""
        return batch % self._workers == self._number

    def write(self, text: memoryview) -> None:
        if self.wants(self._batch):
            self._wait()
            self._output.write(text)

    def in_turn(self, events: Iterable[Event]) -> Iterator[Event]:
        """The events, with a turn ending once each batch has been dealt with."""
        for event in events:
            yield event
            if isinstance(event, RunBatch):
                if self.wants(self._batch):
                    self._pass_on()
                self._batch += 1
        self._output.flush()

    def close(self) -> None:
        os.close(self._receiver)
        os.close(self._sender)

    def _wait(self) -> None:
        if self._may_write:
            return
        for _ in range(_POLLS_BEFORE_SLEEP):
            if self._poll.poll(0):
                break
            os.sched_yield()
        if not os.read(self._receiver, 1):
            raise _RingBrokenError
        self._may_write = True

    def _pass_on(self) -> None:
        self._wait()
        self._output.flush()
        self._may_write = False
        # The next process has already left if nothing remains for it.
        with contextlib.suppress(BrokenPipeError):
            os.write(self._sender, b".")


def print_in_order(job: Callable[[OrderedWorker], None], workers: int, output: BinaryIO) -> None:
    """Does the job in each of that many processes."""
    ring = [os.pipe() for _ in range(workers)]

    def work(number: int) -> list[None]:
        worker = OrderedWorker(number, ring, output)
        with contextlib.closing(worker), contextlib.suppress(_RingBrokenError):
            job(worker)
        return []

    with fork_map(work, workers) as results:
        list(chain(*results))

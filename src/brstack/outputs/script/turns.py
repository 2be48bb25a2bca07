"""Lets several processes print one file, a batch each in turn.

Each follows the whole stream, so each knows the mappings. A byte that goes round a ring of pipes
says whose turn it is to write, which keeps the output in order.
"""

import contextlib
import os
import select
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NoReturn

from brstack.model.errors import BrstackError, warn
from brstack.model.events import Event
from brstack.model.runs import RunBatch
from brstack.util.workers import move_to_processor

# A turn is so short that sleeping for it would cost more than it gains.
_POLLS_BEFORE_SLEEP = 2000
_ALL_WELL = b"."


class _RingBrokenError(Exception):
    """Another process has stopped."""


class Turns:
    def __init__(self, workers: int, output: BinaryIO) -> None:
        self._workers = workers
        self._output = output
        self._number = self._batches = 0
        self._may_write = True
        self._receiver = self._sender = -1
        self._poll = select.poll()

    def is_not_mine(self) -> bool:
        """Whether the next batch, and whatever comes before it, is another process's to print."""
        return self._batches % self._workers != self._number

    def write(self, text: memoryview) -> None:
        if not self.is_not_mine():
            self._wait()
            self._output.write(text)

    def taken(self, events: Iterable[Event]) -> Iterator[Event]:
        """The events, with a turn ending once each batch has been dealt with."""
        for event in events:
            yield event
            if isinstance(event, RunBatch):
                if not self.is_not_mine():
                    self._pass_on()
                self._batches += 1
        self._output.flush()

    def run(self, job: Callable[[], None]) -> None:
        """Does the job in every process. All their warnings and errors come out in this one."""
        ring: list[tuple[int, ...]] = [os.pipe() for _ in range(self._workers)]
        children: list[tuple[int, int]] = []
        reports: list[bytes] = []
        shown: set[str] = set()
        try:
            for number in range(1, self._workers):
                receiver, sender = os.pipe()
                if not (pid := os.fork()):
                    self._serve(number, ring, job, sender)
                os.close(sender)
                children.append((pid, receiver))
            self._join(0, ring)
            # The process that broke the ring reports why.
            with _noting_warnings(shown), contextlib.suppress(_RingBrokenError):
                job()
        finally:
            for descriptor in (descriptor for pipe in ring for descriptor in pipe):
                os.close(descriptor)
            for pid, receiver in children:
                with open(receiver, "rb") as file:
                    reports.append(file.read())
                os.waitpid(pid, 0)
        for messages, error in map(_decoded, reports):
            for message in messages:
                if message not in shown:
                    shown.add(message)
                    warn(message)
            if error:
                raise error

    def _serve(
        self, number: int, ring: list[tuple[int, ...]], job: Callable[[], None], sender: int
    ) -> NoReturn:
        try:
            self._join(number, ring)
            error = None
            with warnings.catch_warnings(record=True) as caught:
                try:
                    job()
                except _RingBrokenError:
                    pass
                except Exception as raised:
                    error = raised
            os.close(self._sender)
            with open(sender, "wb") as file:
                file.write(_encoded([str(each.message) for each in caught], error))
        finally:
            os._exit(0)

    def _join(self, number: int, ring: list[tuple[int, ...]]) -> None:
        """Keeps only this process's two ends, so that its neighbours see if it stops."""
        self._number, self._may_write = number, number == 0
        self._receiver, self._sender = ring[number][0], ring[(number + 1) % len(ring)][1]
        for descriptor in {end for pipe in ring for end in pipe} - {self._receiver, self._sender}:
            os.close(descriptor)
        move_to_processor(number)
        ring[:] = [(self._receiver, self._sender)]
        self._poll.register(self._receiver, select.POLLIN)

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


@contextlib.contextmanager
def _noting_warnings(shown: set[str]) -> Iterator[None]:
    show = warnings.showwarning

    def show_and_note(message: Warning | str, *details: Any, **more: Any) -> None:
        shown.add(str(message))
        show(message, *details, **more)

    warnings.showwarning = show_and_note
    try:
        yield
    finally:
        warnings.showwarning = show


def _encoded(messages: list[str], error: Exception | None) -> bytes:
    if not messages and not error:
        return _ALL_WELL
    import pickle

    return pickle.dumps((messages, error))


def _decoded(report: bytes) -> tuple[list[str], Exception | None]:
    if not report:
        return [], BrstackError("one of the processes that print the recording was killed")
    if report == _ALL_WELL:
        return [], None
    import pickle

    messages, error = pickle.loads(report)
    return messages, error

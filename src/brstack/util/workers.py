"""Shares work among forked processes. Each inherits all that this one has, and sends results."""

import contextlib
import fcntl
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from io import BufferedReader
from typing import Any, BinaryIO, TypeVar

from brstack.model.errors import BrstackError, warn

_Item = TypeVar("_Item")
_SIGKILL = 9
# This lets a fork run a little ahead.
_PIPE_SIZE = 1 << 20
# No pickle starts with this. Work that sends nothing need not import pickle, which takes 2 ms.
_END = b"."


def usable_cores() -> int:
    """1 in a program with threads, since a fork would inherit their locks."""
    threading = sys.modules.get("threading")
    return 1 if threading and threading.active_count() > 1 else len(os.sched_getaffinity(0))


@contextlib.contextmanager
def fork_map(work: Callable[[int], Iterable[_Item]], count: int) -> Iterator[list[Iterator[_Item]]]:
    """What `work` gives for 0, in this process, and for each later number, in a fork.

    A fork waits at a large item until that is taken. After its last item come its error, if any,
    and those of its warnings that have not been given already.
    """
    if count == 1:
        yield [iter(work(0))]
        return
    children: list[tuple[int, BufferedReader]] = []
    try:
        for number in range(1, count):
            reading, writing = os.pipe()
            with contextlib.suppress(OSError):  # a user's pipes may be too large in all
                fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
            if not (pid := os.fork()):
                try:
                    os.close(reading)
                    _send(work, number, writing)
                finally:
                    os._exit(0)
            os.close(writing)
            children.append((pid, open(reading, "rb")))  # noqa: SIM115
        _move_to_processor(0)
        with _noting_warnings() as given:
            yield [iter(work(0)), *(_received(answer, given) for _, answer in children)]
    finally:
        for pid, answer in children:
            # A program that ignores SIGCHLD has no child to wait for.
            with answer, contextlib.suppress(ChildProcessError, ProcessLookupError):
                os.kill(pid, _SIGKILL)
                os.waitpid(pid, 0)


def _move_to_processor(number: int) -> None:
    """A new process starts beside its parent, and the kernel is slow to part them."""
    allowed = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, [sorted(allowed)[(os.getpgrp() + number) % len(allowed)]])
        os.sched_setaffinity(0, allowed)


def _send(work: Callable[[int], Iterable[_Item]], number: int, descriptor: int) -> None:
    """Sends each item in a list of one, then a tuple of any warnings and error, and then _END."""
    _move_to_processor(number)
    error = None
    with open(descriptor, "wb") as pipe, warnings.catch_warnings(record=True) as caught:
        try:
            for item in work(number):
                _dump([item], pipe)
        except Exception as raised:
            error = raised
        if caught or error:
            _dump(([str(each.message) for each in caught], error), pipe)
        pipe.write(_END)


def _dump(message: object, pipe: BinaryIO) -> None:
    import pickle

    pickle.dump(message, pipe)
    pipe.flush()


def _received(pipe: BufferedReader, given: set[str]) -> Iterator[_Item]:
    while not pipe.peek(1).startswith(_END):
        import pickle

        try:
            message = pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):
            raise BrstackError("a worker process was killed, perhaps for lack of memory") from None
        if isinstance(message, list):
            yield message.pop()
            continue
        texts, error = message
        for text in texts:
            if text not in given:
                warn(text)
        if error:
            raise error


@contextlib.contextmanager
def _noting_warnings() -> Iterator[set[str]]:
    show, given = warnings.showwarning, set()

    def show_and_note(message: Warning | str, *details: Any, **more: Any) -> None:
        given.add(str(message))
        show(message, *details, **more)

    warnings.showwarning = show_and_note
    try:
        yield given
    finally:
        warnings.showwarning = show

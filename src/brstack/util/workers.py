"""Shares work with forked processes, each of which has all that this one has."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, TypeVar

from brstack.model.errors import BrstackError

_Item = TypeVar("_Item")
_SIGKILL = 9


def usable_cores() -> int:
    """1 in a program with threads, since a fork would inherit their locks."""
    threading = sys.modules.get("threading")
    return 1 if threading and threading.active_count() > 1 else len(os.sched_getaffinity(0))


def move_to_processor(number: int) -> None:
    """A new process starts beside its parent, and the kernel is slow to part them."""
    allowed = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, [sorted(allowed)[(os.getpgrp() + number) % len(allowed)]])
        os.sched_setaffinity(0, allowed)


@contextlib.contextmanager
def shares(work: Callable[[int], Iterable[_Item]], count: int) -> Iterator[list[Iterable[_Item]]]:
    """What `work` gives for 0, in this process, and for each later number, in a fork.

    A fork's warnings are dropped. It waits at a large item until that is taken.
    """
    children: list[tuple[int, BinaryIO]] = []
    try:
        for number in range(1, count):
            reading, writing = os.pipe()
            if not (pid := os.fork()):
                try:
                    os.close(reading)
                    move_to_processor(number)
                    _send(work, number, writing)
                finally:
                    os._exit(0)
            os.close(writing)
            children.append((pid, open(reading, "rb")))  # noqa: SIM115
        if children:
            move_to_processor(0)
        yield [work(0), *(_received(answer) for _, answer in children)]
    finally:
        for pid, answer in children:
            # A program that ignores SIGCHLD has no child to wait for.
            with answer, contextlib.suppress(ChildProcessError, ProcessLookupError):
                os.kill(pid, _SIGKILL)
                os.waitpid(pid, 0)


def _send(work: Callable[[int], Iterable[_Item]], number: int, descriptor: int) -> None:
    import pickle

    warnings.simplefilter("ignore")
    with open(descriptor, "wb") as pipe:
        try:
            for item in work(number):
                pickle.dump((item,), pipe)
            pickle.dump((), pipe)
        except BrstackError as error:
            pickle.dump(error, pipe)


def _received(pipe: BinaryIO) -> Iterator[_Item]:
    import pickle

    try:
        while message := pickle.load(pipe):
            if isinstance(message, BrstackError):
                raise message
            yield message[0]
    except (EOFError, pickle.UnpicklingError):
        raise BrstackError("a worker ended without its result") from None

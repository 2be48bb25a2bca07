"""Runs one function in several processes at once, each with all that this one has."""

import os
import pickle
import signal
import warnings
from collections.abc import Callable
from typing import BinaryIO, TypeVar

from brstack.model.errors import BrstackError

_Result = TypeVar("_Result")


def in_forks(work: Callable[[int], _Result], count: int) -> list[_Result]:
    """The results for 0, which this process works out, up to `count`."""
    children: list[tuple[int, BinaryIO]] = []
    try:
        for number in range(1, count):
            reading, writing = os.pipe()
            if not (pid := os.fork()):
                try:
                    warnings.simplefilter("ignore")
                    with open(writing, "wb") as pipe:
                        pickle.dump(work(number), pipe)
                finally:
                    os._exit(0)
            os.close(writing)
            children.append((pid, open(reading, "rb")))  # noqa: SIM115
        results = [work(0)]
        try:
            return results + [pickle.load(answer) for _, answer in children]
        except (EOFError, pickle.UnpicklingError):
            raise BrstackError("a worker ended without its result") from None
    finally:
        for pid, answer in children:
            answer.close()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

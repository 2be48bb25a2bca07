"""Sums recordings into a profile."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import TypeVar

from brstack.api.open import Recording
from brstack.api.open import open as open_recording
from brstack.formats.perf_data.reader import PerfDataReader
from brstack.formats.perf_data.store import BATCH_BYTES
from brstack.model.errors import FormatError, UsageError, warn
from brstack.model.events import Event
from brstack.model.runs import RunBatch
from brstack.profile.counting import ContextOf, ProfileBuilder
from brstack.profile.counts import Profile, sum_profiles
from brstack.profile.merged_file import is_profile_file, read_profile_file
from brstack.util.workers import shares, usable_cores

Path = str | os.PathLike[str]

_Item = TypeVar("_Item")

_PART = 1 << 19
_LARGE_FILE = 48 << 20


def load_profile(paths: Path | Iterable[Path], tid: int | None = None) -> Profile:
    """The sum of some recordings and merged profiles. One that is given twice counts once.

    With `tid`, only that thread's samples count.
    """
    names = as_names(paths)
    if len(names) == 1:
        return _load(names[0], tid)
    from brstack.profile.inputs import select

    inputs, repeats, failures = select(names)
    for path, reason in failures:
        raise FormatError(f"{path}: {reason}")
    for path, reason in repeats:
        warn(f"{path}: {reason}")
    return sum_profiles(_load(chosen.path, tid) for chosen in inputs)


def as_names(paths: Path | Iterable[Path]) -> list[str]:
    if isinstance(paths, str | os.PathLike):
        return [os.fspath(paths)]
    return [os.fspath(path) for path in paths]


def only_thread(tid: int | None) -> ContextOf | None:
    return None if tid is None else lambda event, pid, thread, cpu: 0 if thread == tid else None


def count(recording: Recording, tid: int | None = None, cores: int = 1) -> Profile:
    recording.require_branches()
    return counted(recording, ProfileBuilder(recording.address_spaces(), only_thread(tid)), cores)


def counted(recording: Recording, counter: ProfileBuilder, cores: int) -> Profile:
    def add_up(events: Iterable[Event]) -> Iterator[Profile]:
        for event in events:
            counter.add(event)
        yield counter.finish()

    with in_halves(recording, add_up, cores) as halves:
        return next(iter(halves[0])) if len(halves) == 1 else sum_profiles(chain(*halves))


def in_halves(
    recording: Recording, work: Callable[[Iterable[Event]], Iterable[_Item]], cores: int
) -> AbstractContextManager[list[Iterable[_Item]]]:
    """With a second core, a fork does the work on the later samples of a large perf.data.

    Both follow the whole stream, in which the other's batches are empty. So each knows the
    mappings, this one gives every warning, and the results come in the order of the samples.
    """
    reader = recording.reader
    if cores < 2 or not isinstance(reader, PerfDataReader) or reader.mapped_size < _LARGE_FILE:
        return nullcontext([work(recording.events())])
    middle = reader.mapped_size // BATCH_BYTES // 2

    def half(number: int) -> Iterator[Event]:
        batches = 0
        reader.is_unwanted = lambda: (batches >= middle) != number
        try:
            for event in recording.events():
                batches += isinstance(event, RunBatch)
                yield event
        finally:
            reader.is_unwanted = bool

    return shares(lambda number: work(half(number)), 2)


def parts(events: Iterable[Event], counter: ProfileBuilder) -> Iterator[Profile]:
    """The traces, a bounded number at a time. The last part has the totals."""
    for event in events:
        counter.add(event)
        if counter.size >= _PART:
            yield counter.finish()
    yield counter.finish()


def _load(path: str, tid: int | None) -> Profile:
    if is_profile_file(path):
        if tid is not None:
            raise UsageError(f"{path} is a merged profile, which does not keep threads apart")
        return read_profile_file(path).profile
    with open_recording(path) as recording:
        return count(recording, tid, usable_cores())

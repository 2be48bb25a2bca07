"""Sums recordings into a profile."""

import os
from collections.abc import Iterable, Iterator

from brstack.analysis.counting import ContextOf, TraceCounter
from brstack.api.open import Recording
from brstack.api.open import open as open_recording
from brstack.formats.profile_file import is_profile_file, read_profile_file
from brstack.model.errors import FormatError, UsageError, warn
from brstack.model.events import Event
from brstack.model.profile import Profile, sum_profiles

Path = str | os.PathLike[str]

_PART = 1 << 19


def load_profile(paths: Path | Iterable[Path], tid: int | None = None) -> Profile:
    """The sum of some recordings and merged profiles. One that is given twice counts once.

    With `tid`, only that thread's samples count.
    """
    names = as_names(paths)
    if len(names) == 1:
        return _load(names[0], tid)
    from brstack.analysis.inputs import select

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


def count(recording: Recording, tid: int | None = None) -> Profile:
    recording.require_branches()
    counter = TraceCounter(recording.address_spaces(), only_thread(tid))
    for event in recording.events():
        counter.add(event)
    return counter.finish()


def parts(events: Iterable[Event], counter: TraceCounter) -> Iterator[Profile]:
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
        return count(recording, tid)

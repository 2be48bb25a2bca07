"""Summarises a recording or a merged profile."""

import os
from collections import Counter
from collections.abc import Iterator

from brstack.api.open import Recording
from brstack.api.paths import Path
from brstack.model.branch import TYPE_BITS
from brstack.model.description import Description
from brstack.model.events import Event, Lost
from brstack.model.runs import RunBatch
from brstack.outputs.summary import BinarySummary, Summary
from brstack.profile.build import build_profile
from brstack.profile.counts import Counting, Profile, were_recorded
from brstack.profile.executed import executed_of
from brstack.profile.grouping import FLAG_KEYS
from brstack.profile.merged_file import is_profile_file, read_profile_file, version_of
from brstack.profile.symbolizer import Symbolizer
from brstack.symbols.images import Images
from brstack.symbols.options import DEFAULT_OPTIONS, SymbolOptions

_DETAILS = {
    "types": TYPE_BITS,
    "predictions": FLAG_KEYS["mispredict"].mask,
    "cycles": FLAG_KEYS["cycles"].mask,
    "speculation": FLAG_KEYS["spec"].mask,
    "privilege": FLAG_KEYS["priv"].mask,
}


def info(
    path: Path = "perf.data", *, symbols: SymbolOptions = DEFAULT_OPTIONS, instructions: bool = True
) -> Summary:
    """Reads the whole file, and says what is in it and which of its binaries are at hand.

    Without `instructions`, it does not decode a trace's code to count them, and is far quicker.
    """
    if not is_profile_file(os.fspath(path)):
        with Recording(path, symbols) as recording:
            return _of_recording(recording, instructions)
    profile, recordings = read_profile_file(os.fspath(path))
    images = Images(symbols, embedded=profile.embedded)
    count = profile.instructions
    if count is None and profile.is_exact and instructions:
        executed, missing = executed_of(profile, Symbolizer(profile.binaries, images))
        count = None if missing else executed.total("instructions")
    columns = {"types": "detail", "predictions": "mispredicts", "cycles": "cycles"}
    return Summary(
        Description(events=(), format=f"merged profile, version {version_of(profile)}"),
        profile.samples,
        profile.branches,
        profile.contiguous,
        tuple(name for name, column in columns.items() if profile.edges.total(column)),
        _binaries(profile, _landings(profile), images),
        recordings=len(recordings),
        instructions=count,
        exact=profile.is_exact,
        short=profile.is_short,
    )


class _Activity:
    """Gathers what a recording's summary needs, while its profile is built."""

    def __init__(self) -> None:
        self.threads: set[tuple[int, int]] = set()
        self.times: list[int] = []
        self.lost = self.details = 0
        self.landings: Counter[int] = Counter()

    def context_of(self, event: int, pid: int, tid: int, cpu: int) -> int:
        self.threads.add((pid, tid))
        return 0

    def watch(self, events: Iterator[Event]) -> Iterator[Event]:
        for event in events:
            if isinstance(event, Lost):
                self.lost += event.number
            elif isinstance(event, RunBatch) and len(event):
                times = [*self.times, event.header(0).time, event.header(len(event) - 1).time]
                self.times = [min(times), max(times)]
            yield event

    def add(self, part: Profile) -> None:
        self.landings += _landings(part)
        for (detail,) in part.edges["detail"].summing():
            self.details |= detail


def _of_recording(recording: Recording, instructions: bool) -> Summary:
    spaces, activity = recording.address_spaces(), _Activity()
    counting = Counting(activity.context_of, sum(_DETAILS.values()), every_entry=True)
    watch, course = activity.watch, None
    if recording.description.is_trace:
        from brstack.execution.course import Course

        course = Course(recording.address_spaces(), recording.description.arch, instructions)
        watch = lambda events: course.watch(activity.watch(events))  # noqa: E731
    profile = build_profile(recording, spaces, counting, watch=watch, take_part=activity.add)
    summary = Summary(
        recording.description,
        profile.samples,
        profile.branches,
        profile.contiguous,
        tuple(name for name, mask in _DETAILS.items() if activity.details & mask),
        _binaries(profile, activity.landings, spaces.images),
        (activity.times[1] - activity.times[0]) / 1e9 if any(activity.times) else None,
        len({pid for pid, _ in activity.threads}),
        len(activity.threads),
        activity.lost,
        exact=profile.is_exact,
        short=profile.is_short,
    )
    if course is None:
        return summary
    endings = course.endings
    return summary._replace(
        instructions=course.instructions, signals=dict(endings.signals), endings=tuple(endings.ends)
    )


def _landings(profile: Profile) -> Counter[int]:
    """How many branches land in each binary."""
    return profile.edges.where(were_recorded(profile.edges)).totals_by("target_binary", "count")


def _binaries(
    profile: Profile, landings: Counter[int], images: Images
) -> tuple[BinarySummary, ...]:
    branches: Counter[tuple[str, str]] = Counter()
    symbols: Counter[tuple[str, str]] = Counter()
    for number, count in landings.items():
        image = images[profile.binaries[number]]
        branches[image.path, image.build_id.hex()] += count
        symbols[image.path, image.build_id.hex()] += len(image.symbols)
    return tuple(BinarySummary(*key, count, symbols[key]) for key, count in branches.most_common())

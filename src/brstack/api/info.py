"""Summarises a recording or a merged profile."""

import os
from collections import Counter

from brstack.api.open import Recording
from brstack.api.open import open as open_recording
from brstack.api.profile import Path, parts
from brstack.model.branch import TYPE_BITS
from brstack.model.description import Description
from brstack.model.events import Event, Lost
from brstack.model.runs import HEADER, RunBatch
from brstack.outputs.summary import BinarySummary, Summary
from brstack.profile.counting import ProfileBuilder
from brstack.profile.counts import COUNT, CYCLES, DETAIL, MISPREDICTS, TARGET_BINARY, Profile
from brstack.profile.grouping import FLAG_KEYS
from brstack.profile.merged_file import VERSION, is_profile_file, read_profile_file
from brstack.symbols.images import Images
from brstack.symbols.options import DEFAULT_OPTIONS, SymbolOptions

_DETAILS = {
    "types": TYPE_BITS,
    "predictions": FLAG_KEYS["mispredict"].mask,
    "cycles": FLAG_KEYS["cycles"].mask,
    "speculation": FLAG_KEYS["spec"].mask,
    "privilege": FLAG_KEYS["priv"].mask,
}


def info(path: Path = "perf.data", *, symbols: SymbolOptions = DEFAULT_OPTIONS) -> Summary:
    """Reads the whole file, and says what is in it and which of its binaries are at hand."""
    if not is_profile_file(os.fspath(path)):
        with open_recording(path, symbols) as recording:
            return _of_recording(recording)
    profile, recordings = read_profile_file(os.fspath(path))
    columns = {"types": DETAIL, "predictions": MISPREDICTS, "cycles": CYCLES}
    return Summary(
        Description(events=(), format=f"merged profile, version {VERSION}"),
        profile.samples,
        profile.branches,
        profile.contiguous,
        tuple(name for name, column in columns.items() if profile.traces.total(column)),
        _binaries(profile, _landings(profile), Images(symbols)),
        recordings=len(recordings),
    )


class _Activity:
    """Watches the events on their way to the counter."""

    def __init__(self) -> None:
        self.threads: set[tuple[int, int]] = set()
        self.times: list[int] = []
        self.lost = 0

    def context_of(self, event: int, pid: int, tid: int, cpu: int) -> int:
        self.threads.add((pid, tid))
        return 0

    def see(self, event: Event) -> Event:
        if isinstance(event, Lost):
            self.lost += event.number
        elif isinstance(event, RunBatch) and len(event):
            ends = 0, (len(event) - 1) * HEADER.size
            times = self.times + [HEADER.unpack_from(event.headers, at)[0] for at in ends]
            self.times = [min(times), max(times)]
        return event


def _of_recording(recording: Recording) -> Summary:
    spaces = recording.address_spaces()
    activity = _Activity()
    counter = ProfileBuilder(spaces, activity.context_of, sum(_DETAILS.values()), every_entry=True)
    landings: Counter[int] = Counter()
    seen = 0
    for profile in parts(map(activity.see, recording.events()), counter):
        landings += _landings(profile)
        for (flags,) in profile.traces.select(DETAIL).summed(1):
            seen |= flags
    return Summary(
        recording.description,
        profile.samples,
        profile.branches,
        profile.contiguous,
        tuple(name for name, mask in _DETAILS.items() if seen & mask),
        _binaries(profile, landings, spaces.images),
        (activity.times[1] - activity.times[0]) / 1e9 if any(activity.times) else None,
        len({pid for pid, _ in activity.threads}),
        len(activity.threads),
        activity.lost,
    )


def _landings(profile: Profile) -> Counter[int]:
    rows = profile.traces.select(TARGET_BINARY, COUNT).summed(1)
    return Counter(dict(zip(rows.column(0), rows.column(1), strict=True)))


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

"""Reads recordings into functions, for `annotate` and `export html`."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from brstack.api.open import Recording
from brstack.api.profile import Path, as_names, load_profile, only_thread
from brstack.model.description import Description
from brstack.model.errors import UsageError
from brstack.model.events import Event
from brstack.profile.counting import ProfileBuilder
from brstack.profile.counts import Profile
from brstack.profile.functions import FunctionTable
from brstack.profile.gaps import LooseEnds
from brstack.profile.merged_file import is_profile_file
from brstack.profile.symbolizer import Symbolizer
from brstack.symbols.images import Images
from brstack.symbols.options import SymbolOptions

# Takes a recording, and its events as they are counted.
Watcher = Callable[[Recording, Iterator[Event]], None]


class Survey(NamedTuple):
    description: Description
    functions: FunctionTable


def survey(
    source: Path | Iterable[Path] | Profile,
    symbols: SymbolOptions,
    tid: int | None = None,
    watch: Watcher | None = None,
) -> Survey:
    """Reads each input once, so it may be a pipe. Only a lone recording can be watched."""
    images, description = Images(symbols), Description(events=(), format="merged profile")
    if isinstance(source, Profile):
        if tid is not None:
            raise UsageError("a profile does not keep threads apart")
        profile = source
    elif len(names := as_names(source)) != 1 or is_profile_file(names[0]):
        profile = load_profile(names, tid)
    else:
        with Recording(names[0], symbols) as recording:
            profile, images = _count(recording, tid, watch)
            description = recording.description
    if tid is not None and not profile.samples:
        raise UsageError(f"the recording has no samples of thread {tid}")
    places = Symbolizer(profile.binaries, images, description.arch)
    return Survey(description, FunctionTable(profile, places))


def _count(recording: Recording, tid: int | None, watch: Watcher | None) -> tuple[Profile, Images]:
    recording.require_branches()
    spaces, ends = recording.address_spaces(), LooseEnds(tid)
    counter = ProfileBuilder(spaces, only_thread(tid))

    def counted() -> Iterator[Event]:
        for event in recording.events():
            counter.add(event)
            for run in ends.of(event):
                counter.add(run)
            yield event

    events = counted()
    if watch:
        watch(recording, events)
    for _ in events:
        pass
    profile = counter.finish()
    return profile._replace(branches=profile.branches - ends.added), spaces.images

"""The one function that turns a recording into a profile. Every command goes through it."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Protocol

from brstack.formats.perf_data.store import BATCH_BYTES
from brstack.model.description import Description
from brstack.model.events import Event, Lost, TraceError
from brstack.profile.counting import ProfileBuilder
from brstack.profile.counts import BinaryNumbers, Counting, Profile, sum_profiles
from brstack.symbols.spaces import AddressSpaces
from brstack.util.workers import fork_map, usable_cores

_PART_EDGES = 1 << 19
_LARGE_FILE = 48 << 20


class EventSource(Protocol):
    """What is needed of a `Recording`."""

    @property
    def description(self) -> Description: ...

    @property
    def damage(self) -> list[str]: ...

    @property
    def shareable_size(self) -> int: ...

    def events(self) -> Iterator[Event]: ...

    def share(self, wants: Callable[[int], bool]) -> Iterator[Event]: ...


def build_profile(
    recording: EventSource,
    spaces: AddressSpaces,
    counting: Counting,
    *,
    watch: Callable[[Iterator[Event]], Iterator[Event]] | None = None,
    take_part: Callable[[Profile], object] | None = None,
    may_fork: bool = True,
) -> Profile:
    """Reads the recording once, and keeps `spaces` up to date with it.

    `watch` is given the events, each just after it has been counted, and gives back any that it
    has yet to read. To bound the memory, `take_part` is given the edges some at a time, and the
    result then has only the totals. With a second core, a fork counts half of a large file.
    """
    builder, numbers = ProfileBuilder(spaces, counting), BinaryNumbers()
    is_large = recording.shareable_size > _LARGE_FILE
    forks = may_fork and is_large and not watch and not counting.path_length and usable_cores() > 1
    middle = recording.shareable_size // BATCH_BYTES // 2
    has_gaps = False

    def handed_over(part: Profile) -> Profile:
        if not take_part:
            return part
        take_part(part := numbers.renumbered(part))
        return part._replace(edges=Profile().edges)

    def counted(events: Iterator[Event]) -> Iterator[Event]:
        nonlocal has_gaps
        for event in events:
            has_gaps |= isinstance(event, Lost | TraceError)
            builder.add(event)
            yield event

    def count(half: int) -> Iterator[Profile]:
        events = recording.share(lambda n: (n >= middle) == half) if forks else recording.events()
        events = counted(events)
        for _ in watch(events) if watch else events:
            if take_part and len(builder) >= _PART_EDGES:
                yield builder.take(is_last=False)
        yield builder.take(is_last=True)

    with fork_map(count, 2 if forks else 1) as halves:
        parts = list(map(handed_over, chain(*halves)))
    profile = parts[0] if len(parts) == 1 else sum_profiles(parts)
    is_exact = recording.description.is_trace
    is_short = is_exact and (has_gaps or recording.description.is_partial or bool(recording.damage))
    return profile._replace(embedded=spaces.images.embedded, is_exact=is_exact, is_short=is_short)

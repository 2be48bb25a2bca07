"""Reads recordings into a profile by function, with their call stacks if those are wanted."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from brstack.api.open import Recording
from brstack.api.paths import Path, as_names
from brstack.api.profile import load_profile, require_thread
from brstack.model.description import Description
from brstack.model.errors import BrstackError, FormatError, UsageError
from brstack.model.events import Event
from brstack.model.filters import BranchFilter
from brstack.profile.build import build_profile
from brstack.profile.counts import Counting, Profile
from brstack.profile.function_names import ProfileImages
from brstack.profile.functions import FunctionProfile
from brstack.profile.merged_file import is_profile_file
from brstack.profile.selection import EVERYTHING, Only, sample_contexts
from brstack.profile.symbolizer import Symbolizer
from brstack.symbols.options import SymbolOptions
from brstack.symbols.spaces import AddressSpaces

if TYPE_CHECKING:
    from brstack.profile.stacks import Stacks

_REMEDY = "record some with `brstack record -g`, `brstack trace` or `perf record -g`"


def load_functions(
    source: Path | Iterable[Path] | Profile,
    symbols: SymbolOptions,
    tid: int | None = None,
    *,
    only: Only = EVERYTHING,
    with_stacks: bool = False,
    with_tree: bool = True,
) -> tuple[Description, FunctionProfile]:
    """Reads each input once, so it may be a pipe. `only` chooses among a lone recording's samples.

    Only a lone recording gives stacks, and `with_stacks` it needs no branches. It is far quicker
    to sum them by function than to keep their tree as well.
    """
    if isinstance(source, Profile):
        if tid is not None:
            raise UsageError("a profile does not keep threads apart")
        profile = source
    elif len(names := as_names(source)) != 1 or is_profile_file(names[0]):
        profile = load_profile(names, tid)
    else:
        with Recording(names[0], symbols) as recording:
            chosen = only if tid is None else only._replace(tids=(tid,))
            functions = _of_recording(recording, chosen, with_stacks, with_tree)
            description, profile = recording.description, functions.profile
        require_thread(tid, profile)
        return description, functions
    require_thread(tid, profile)
    symbolizer = Symbolizer(profile.binaries, ProfileImages(profile, symbols))
    return Description(events=(), format="merged profile"), FunctionProfile(profile, symbolizer)


def load_stacks(
    path: str, symbols: SymbolOptions, tid: int | None, by_address: bool
) -> FunctionProfile:
    """A recording's stacks without its branches. It must have some."""
    from brstack.profile.stacks import Detail, has_stacks, read_stacks

    if is_profile_file(path):
        raise FormatError(f"{path} is a profile, which keeps no call stacks: {_REMEDY}")
    with Recording(path, symbols) as recording:
        description, spaces = recording.description, recording.address_spaces()
        if not has_stacks(description):
            raise FormatError(f"{recording.name} has no call stacks: {_REMEDY}")
        only = Only(tids=() if tid is None else (tid,))
        detail = Detail.ADDRESSES if by_address else Detail.FUNCTIONS
        stacks = read_stacks(recording.events(), description, spaces, detail, only, recording.name)
    if stacks is None:
        whose = "" if tid is None else f" of thread {tid}"
        raise FormatError(f"{recording.name} has no samples{whose}")
    return FunctionProfile(Profile(), Symbolizer((), spaces.images, description.arch), stacks)


def _of_recording(
    recording: Recording,
    only: Only,
    with_stacks: bool,
    with_tree: bool,
) -> FunctionProfile:
    description, spaces = recording.description, recording.address_spaces()
    reader = _StackReader(recording, spaces, only, with_tree)
    watch = reader.watch if with_stacks and _needs_stacks(description) else None
    if not watch:
        recording.require_branches()
    contexts = sample_contexts((), only, description.events, spaces) if only.picks_samples else None
    profile = build_profile(recording, spaces, Counting(contexts), watch=watch)
    if reader.stacks is None:
        recording.require_branches()
    elif description.keeps_calls:
        # The entries of a stack of calls are no measure of the branches that were taken.
        profile = profile._replace(edges=Profile().edges)
    symbolizer = Symbolizer(profile.binaries, spaces.images, description.arch)
    functions = FunctionProfile(profile, symbolizer, reader.stacks)
    functions.why_no_stacks = reader.failure
    return functions


def _needs_stacks(description: Description) -> bool:
    """Where the branches do not say what ran, the sampled addresses must, as stacks of one."""
    from brstack.profile.stacks import has_stacks

    return has_stacks(description) or not any(
        "brstack" in event.fields and BranchFilter.ANY in event.branch_filter
        for event in description.events
    )


class _StackReader:
    """Follows a recording's call stacks while its profile is built."""

    def __init__(
        self, recording: Recording, spaces: AddressSpaces, only: Only, with_tree: bool
    ) -> None:
        self.stacks: Stacks | None = None
        self.failure = ""
        self._recording, self._images, self._only = recording, spaces.images, only
        self._with_tree, self._has_read_all = with_tree, False

    def watch(self, events: Iterator[Event]) -> Iterator[Event]:
        from brstack.profile.stacks import Detail, read_stacks

        detail = Detail.FUNCTIONS if self._with_tree else Detail.TOTALS
        recording = self._recording
        spaces, description = recording.address_spaces(), recording.description
        spaces.images = self._images
        try:
            self.stacks = read_stacks(
                self._all_of(events), description, spaces, detail, self._only, recording.name
            )
        except BrstackError as error:
            # A trace whose code is not at hand still has its edges, but a reader's failure stands.
            if not self._has_read_all:
                raise
            self.failure = str(error)
        return events

    def _all_of(self, events: Iterator[Event]) -> Iterator[Event]:
        yield from events
        self._has_read_all = True

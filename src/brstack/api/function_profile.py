"""Reads recordings into a profile by function, for `annotate` and `export html`."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from brstack.api.open import Recording
from brstack.api.paths import Path, as_names
from brstack.api.profile import load_profile, of_thread
from brstack.model.description import Description
from brstack.model.errors import UsageError
from brstack.model.events import Event
from brstack.profile.build import build_profile
from brstack.profile.counts import Profile
from brstack.profile.functions import FunctionProfile
from brstack.profile.merged_file import is_profile_file
from brstack.profile.symbolizer import Symbolizer
from brstack.symbols.images import Images
from brstack.symbols.options import SymbolOptions


def load_functions(
    source: Path | Iterable[Path] | Profile,
    symbols: SymbolOptions,
    tid: int | None = None,
    watch: Callable[[Recording, Iterator[Event]], Iterator[Event]] | None = None,
) -> tuple[Description, FunctionProfile]:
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
            recording.require_branches()
            spaces, watcher = (
                recording.address_spaces(),
                partial(watch, recording) if watch else None,
            )
            profile = build_profile(recording, spaces, of_thread(tid), watch=watcher)
            images, description = spaces.images, recording.description
    if tid is not None and not profile.samples:
        raise UsageError(f"the recording has no samples of thread {tid}")
    images.embedded.update(profile.embedded)
    symbolizer = Symbolizer(profile.binaries, images, description.arch)
    return description, FunctionProfile(profile, symbolizer)

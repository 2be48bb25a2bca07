"""`load_profile`: reads recordings and merged profiles into one `Profile`."""

from collections.abc import Iterable

from brstack.api.open import Recording
from brstack.api.paths import Path, as_names
from brstack.model.errors import FormatError, UsageError, warn
from brstack.profile.build import build_profile
from brstack.profile.counts import Counting, Profile, sum_profiles
from brstack.profile.merged_file import is_profile_file, read_profile_file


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


def of_thread(tid: int | None) -> Counting:
    """Counts one thread, or all."""
    if tid is None:
        return Counting()
    return Counting(lambda event, pid, thread, cpu: () if thread == tid else None)


def _load(path: str, tid: int | None) -> Profile:
    if is_profile_file(path):
        if tid is not None:
            raise UsageError(f"{path} is a merged profile, which does not keep threads apart")
        return read_profile_file(path).profile
    with Recording(path) as recording:
        recording.require_branches()
        return build_profile(recording, recording.address_spaces(), of_thread(tid))


def require_thread(tid: int | None, profile: Profile) -> None:
    """Refuses a profile that the choice of a thread left empty."""
    if tid is not None and not profile.samples:
        raise UsageError(f"the recording has no samples of thread {tid}")

"""Sums many recordings into one file, on this machine's cores or on a Dask cluster."""

import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from brstack.api.open import Recording
from brstack.api.paths import Path, as_names
from brstack.formats.whole_file import write_whole
from brstack.model.errors import BrstackError, BrstackWarning, FormatError, UsageError, warn
from brstack.profile.build import build_profile
from brstack.profile.counts import Counting, Profile, sum_profiles
from brstack.profile.inputs import Input, Problem, expand, explain, select
from brstack.profile.merged_file import (
    MergedProfile,
    check_replaceable,
    encode,
    is_profile_file,
    read_profile_file,
)
from brstack.util import progress
from brstack.util.libraries import needs_library
from brstack.util.workers import fork_map, usable_cores

# A task sums this much input, at most, before it reports. Less is lost if its worker dies, and
# more spares the driver from adding up a profile for every file.
_TASK_BYTES = 256 << 20
_TASKS_PER_WORKER = 4
_CONNECT_SECONDS = 10

_Sum = tuple[Profile, list[Problem]]


class MergeResult(NamedTuple):
    """What `merge` summed, and what it left out.

    Each input is in one list. Those in `repeats` and `failures` add nothing to the profile.
    """

    profile: Profile
    merged: list[str]
    repeats: list[Problem]
    failures: list[Problem]


def merge(
    paths: Path | Iterable[Path],
    output: Path | None = None,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> MergeResult:
    """Sums recordings, merged profiles and folders of them, and writes the sum to `output`.

    A damaged input is left out whole, and listed in the result. If none is sound, nothing is
    written. A cluster's workers must see the files at the same paths, and need no binaries.
    """
    if jobs is not None and jobs < 1:
        raise UsageError(f"there must be at least one job, not {jobs}")
    given = as_names(paths)
    target = None if output is None else os.fspath(output)
    if target is not None:
        check_replaceable(target)
    # An earlier sum in a folder is replaced. It is added to only when it is named itself.
    names = [name for name in expand(given) if not _same_file(name, target) or name in given]
    if not names:
        raise UsageError("there are no files to merge")
    inputs, repeats, failures = select(names)
    profile = sum_profiles(_partial_sums(inputs, jobs, scheduler, failures))
    failed = {problem.path for problem in failures}
    counted = [chosen for chosen in inputs if chosen.path not in failed]
    if target is not None and counted:
        if any(_same_file(name, target) for name in failed):
            raise BrstackError(f"will not replace {target}, whose contents could not be added")
        recordings = tuple(mark for chosen in counted for mark in chosen.recordings)
        write_whole(target, encode(MergedProfile(profile, recordings)), mode=0o600)
    return MergeResult(profile, [chosen.path for chosen in counted], repeats, failures)


def _same_file(path: str, other: str | None) -> bool:
    return other is not None and os.path.realpath(path) == os.path.realpath(other)


def _partial_sums(
    inputs: list[Input], jobs: int | None, scheduler: str | None, failures: list[Problem]
) -> Iterator[Profile]:
    """Each task's sum, in order. Only a few are ever waiting, whatever the number of files."""
    workers = min(jobs or usable_cores(), len(inputs))
    is_shared = scheduler is not None or workers > 1
    # A pipe can be read only by the process that was given it.
    here = [chosen.path for chosen in inputs if not is_shared or chosen.size is None]
    yield from _load_each(progress.each(here, "merging", "files") if here[1:] else here, failures)
    if is_shared:
        sums = _in_forks(inputs, workers) if scheduler is None else _on_cluster(inputs, scheduler)
        for profile, problems in sums:
            failures += problems
            yield profile


def _in_forks(inputs: list[Input], workers: int) -> Iterator[_Sum]:
    tasks = list(_tasks(inputs, workers))

    def work(number: int) -> Iterable[_Sum]:
        """This process, number 0, only adds up what the others send."""
        return map(sum_files, tasks[number - 1 :: workers]) if number else ()

    with fork_map(work, workers + 1) as results:
        for task in progress.each(range(len(tasks)), "merging", "tasks"):
            yield next(results[1 + task % workers])


def _on_cluster(inputs: list[Input], address: str) -> Iterator[_Sum]:
    from concurrent.futures import CancelledError, Future

    with needs_library("distributed", "--scheduler"):
        from distributed import Client, KilledWorker
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BrstackError(f"cannot reach the scheduler at {address}: {error}") from None
    with client:
        workers = max(sum(client.nthreads().values()), 1)
        executor, tasks = client.get_executor(pure=False), deque(_tasks(inputs, workers))
        waiting: deque[Future[_Sum]] = deque()
        if not client.nthreads():
            warn(f"waiting for {address} to have a worker")
        try:
            for _ in progress.each(range(len(tasks)), "merging", "tasks"):
                while tasks and len(waiting) < 2 * workers:
                    waiting.append(executor.submit(sum_files, tasks.popleft(), os.getcwd()))
                yield waiting.popleft().result()
        except (KilledWorker, ImportError, CancelledError) as error:
            raise BrstackError(f"the cluster could not finish the merge: {error!r}") from None


def _tasks(inputs: list[Input], workers: int) -> Iterator[list[str]]:
    sizes = {chosen.path: chosen.size for chosen in inputs if chosen.size is not None}
    budget = min(sum(sizes.values()) // (workers * _TASKS_PER_WORKER), _TASK_BYTES)
    task, used = [], 0
    for path, size in sizes.items():
        task.append(path)
        used += size
        if used >= budget:
            yield task
            task, used = [], 0
    if task:
        yield task


def sum_files(paths: list[str], folder: str = "") -> _Sum:
    """One task. It changes nothing, so a cluster may run it again when a worker dies."""
    failures: list[Problem] = []
    return sum_profiles(_load_each(paths, failures, folder)), failures


def _load_each(
    paths: Iterable[str], failures: list[Problem], folder: str = ""
) -> Iterator[Profile]:
    for path in paths:
        whole = os.path.join(folder, path)
        try:
            yield _load_sound(whole)
        except (OSError, BrstackError) as error:
            failures.append(Problem(path, explain(error, whole)))


def _load_sound(path: str) -> Profile:
    if is_profile_file(path):
        return read_profile_file(path).profile
    # Damage is listed in the result, and is no warning.
    with (
        warnings.catch_warnings(action="ignore", category=BrstackWarning),
        Recording(path) as recording,
    ):
        recording.require_branches()
        profile = build_profile(recording, recording.address_spaces(), Counting(), may_fork=False)
        for damage in recording.damage:
            raise FormatError(damage)
    return profile

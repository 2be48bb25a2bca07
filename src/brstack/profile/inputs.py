"""Chooses which of many input files to count, so that no recording is counted twice."""

import filecmp
import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from brstack.model.errors import BrstackError
from brstack.profile.merged_file import is_profile_file, read_profile_file

_BLOCK = 4096
_BLOCKS = 64


class Input(NamedTuple):
    """A file to be counted.

    `recordings` are fingerprints: the file's own, or those in a merged profile.

    A pipe has no size.
    """

    path: str
    size: int | None
    recordings: tuple[str, ...]
    is_merged: bool = False


class Problem(NamedTuple):
    """An input that was left out, and why."""

    path: str
    reason: str


class Selection(NamedTuple):
    """The inputs to count, those that repeat another, and those that cannot be read."""

    inputs: list[Input]
    repeats: list[Problem]
    failures: list[Problem]


def expand(paths: Iterable[str]) -> Iterator[str]:
    """The paths, with each folder replaced by the files under it, other than hidden ones."""
    for path in paths:
        if not os.path.isdir(path) or _is_split_recording(path):
            yield path
            continue
        with os.scandir(path) as entries:
            inside = sorted(
                entry.path
                for entry in entries
                if not entry.name.startswith(".")
                and (entry.is_file() or entry.is_dir(follow_symlinks=False))
            )
        yield from expand(inside)


def select(paths: Iterable[str]) -> Selection:
    selection = Selection([], [], [])
    found: list[Input] = []
    for path in paths:
        try:
            found.append(_identify(path))
        except (OSError, BrstackError) as error:
            selection.failures.append(Problem(path, explain(error, path)))
    # Merged profiles go first, the largest first, since nothing can be taken out of one.
    found.sort(key=lambda candidate: -len(candidate.recordings) if candidate.is_merged else 0)
    holders: dict[str, list[Input]] = {}
    for candidate in found:
        earlier = [
            next((held.path for held in holders.get(mark, ()) if _confirm(held, candidate)), None)
            for mark in candidate.recordings
        ]
        holder = next(filter(None, earlier), None)
        if holder is None:
            selection.inputs.append(candidate)
            for mark in candidate.recordings:
                holders.setdefault(mark, []).append(candidate)
        elif all(earlier):
            selection.repeats.append(Problem(candidate.path, f"already counted in {holder}"))
        else:
            reason = f"some of its recordings are also in {holder}, and would count twice"
            selection.failures.append(Problem(candidate.path, reason))
    return selection


def explain(error: Exception, path: str) -> str:
    """The reason alone, to follow the path."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error).removeprefix(path).lstrip(": ")


def _is_split_recording(path: str) -> bool:
    """`perf record --threads` writes a folder."""
    return os.path.isfile(f"{path}/data") and os.path.isfile(f"{path}/data.0")


def _confirm(one: Input, other: Input) -> bool:
    """Whether a fingerprint in common means the same recording, by every byte where possible."""
    if one.is_merged or other.is_merged or os.path.isdir(one.path):
        return True
    return os.path.samefile(one.path, other.path) or filecmp.cmp(one.path, other.path, False)


def _identify(path: str) -> Input:
    if is_profile_file(path):
        profile, recordings = read_profile_file(path)
        return Input(path, len(profile.edges.data), recordings, is_merged=True)
    if path == "-" or stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        # A stream can be read only once.
        return Input(path, None, (os.urandom(16).hex(),))
    parts = [path] if os.path.isfile(path) else [f"{path}/data", f"{path}/data.0"]
    digest = hashlib.sha256()
    total = 0
    for part in parts:
        with open(part, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(b"%d:" % size)
            # Blocks from end to end stand for the whole: samples carry times and addresses.
            step = max(size // _BLOCKS, _BLOCK)
            for offset in (*range(0, size, step), max(size - _BLOCK, 0)):
                digest.update(os.pread(file.fileno(), _BLOCK, offset))
        total += size
    return Input(path, total, (digest.hexdigest()[:32],))

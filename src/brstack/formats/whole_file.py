"""Writes a result so that it appears whole or not at all."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from brstack.model.errors import BrstackError, UsageError


def check_writable(path: str, inputs: Iterable[str] = ()) -> None:
    """Refuses now, before the work, an input or what `write_whole` would refuse after it."""
    if path == "-":
        return
    for other in inputs:
        if os.path.isfile(path) and os.path.isfile(other) and os.path.samefile(path, other):
            raise UsageError(f"will not write over the input {other}: choose another -o")
    target = os.path.realpath(path)
    if os.path.isdir(target) or path.endswith("/"):
        raise UsageError(f"cannot write {path}: it is a folder")
    if not _is_stream(path):
        with writing(path):
            probe_beside(target)


def probe_beside(target: str) -> None:
    """Raises OSError unless a file can be made in the target's folder."""
    descriptor, partial = _create_beside(target, 0o600)
    os.close(descriptor)
    os.unlink(partial)


def write_whole(path: str, data: bytes, mode: int = 0o666, *, sync: bool = True) -> None:
    """`-` is standard output. A FIFO or a device is written in place.

    A result that is quickly made again can do without `sync`, which waits on a busy disk.
    """
    with whole_file(path, mode, sync=sync) as file:
        file.write(data)


@contextmanager
def whole_file(path: str, mode: int = 0o666, *, sync: bool = True) -> Iterator[BinaryIO]:
    """As `write_whole`, for a result that is written piece by piece."""
    if path == "-":
        yield sys.stdout.buffer
    elif _is_stream(path):
        with io.BufferedWriter(_NamedOutput(path, path)) as stream:
            yield stream
    else:
        target = os.path.realpath(path)
        with writing(path):
            descriptor, partial = _create_beside(target, mode)
        try:
            with io.BufferedWriter(_NamedOutput(descriptor, path)) as file:
                yield file
                with writing(path):
                    file.flush()
                    if sync:
                        os.fsync(descriptor)
                    file.close()
                    os.replace(partial, target)
        except BaseException:
            os.unlink(partial)
            raise


@contextmanager
def writing(path: str) -> Iterator[None]:
    """Blames the output for an OSError. Nothing within may read an input."""
    try:
        yield
    except OSError as error:
        raise BrstackError(f"cannot write {path}: {error.strerror}") from None


class _NamedOutput(io.FileIO):
    """Reports its own failures, so that the caller's other ones are not taken for them."""

    def __init__(self, file: str | int, path: str) -> None:
        self._path = path
        with writing(path):
            super().__init__(file, "wb")

    def write(self, data: Any) -> int:
        with writing(self._path):
            return super().write(data)


def _is_stream(path: str) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)


def _create_beside(target: str, mode: int) -> tuple[int, str]:
    partial = os.path.join(os.path.dirname(target), f".brstack-{os.urandom(6).hex()}")
    return os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), partial

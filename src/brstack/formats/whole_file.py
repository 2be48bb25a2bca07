"""Writes a result so that it appears whole or not at all."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from brstack.model.errors import BrstackError, UsageError


def check_writable(path: str) -> None:
    """Refuses now, before the work, what `write_whole` would refuse after it."""
    if path == "-":
        return
    target = os.path.realpath(path)
    if os.path.isdir(target) or path.endswith("/"):
        raise UsageError(f"cannot write {path}: it is a folder")
    if _is_stream(path):
        return
    try:
        probe_beside(target)
    except OSError as error:
        raise BrstackError(f"cannot write {path}: {error.strerror}") from None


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
        return
    try:
        if _is_stream(path):
            with open(path, "wb") as stream:
                yield stream
        else:
            with _replacement(os.path.realpath(path), mode, sync) as file:
                yield file
    except OSError as error:
        raise BrstackError(f"cannot write {path}: {error.strerror}") from None


def _is_stream(path: str) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)


def _create_beside(target: str, mode: int) -> tuple[int, str]:
    partial = os.path.join(os.path.dirname(target), f".brstack-{os.urandom(6).hex()}")
    return os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), partial


@contextmanager
def _replacement(target: str, mode: int, sync: bool) -> Iterator[BinaryIO]:
    descriptor, partial = _create_beside(target, mode)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(descriptor)
        os.replace(partial, target)
    except BaseException:
        os.unlink(partial)
        raise

"""Looks at the files and sockets behind a recorded thread's descriptors."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from brstack.engines.common import libc, procfs
from brstack.engines.software.backend import syscalls

if TYPE_CHECKING:
    import socket

_PTY_MASTER = os.makedev(5, 2)
# The kernel reads a terminal through a buffer of this size, and waits only for the first.
_TERMINAL_CHUNK = 64


def file_of(tid: int, descriptor: int) -> os.stat_result:
    return os.stat(f"/proc/{tid}/fd/{descriptor % 2**32}")


def is_blocking(tid: int, descriptor: int) -> bool:
    flags = procfs.read(tid, f"fdinfo/{descriptor % 2**32}").split()[3]
    return not int(flags, 8) & os.O_NONBLOCK


@contextmanager
def borrowed_socket(tid: int, descriptor: int) -> Iterator["socket.socket"]:
    import socket

    with _borrowed(tid, descriptor) as copy:
        borrowed = socket.socket(fileno=copy)
        try:
            yield borrowed
        finally:
            borrowed.detach()


def socket_timeout(tid: int, descriptor: int, is_receiving: bool) -> int:
    """In nanoseconds; 0 if it has none."""
    import socket

    option = socket.SO_RCVTIMEO if is_receiving else socket.SO_SNDTIMEO
    with borrowed_socket(tid, descriptor) as borrowed:
        seconds, microseconds = struct.unpack(
            "qq", borrowed.getsockopt(socket.SOL_SOCKET, option, 16)
        )
    return int(seconds * 10**9 + microseconds * 10**3)


def terminal_minimum(tid: int, descriptor: int) -> int:
    """The bytes that a read of a terminal waits for (VMIN), or 0 if it may return with fewer."""
    import termios

    with _borrowed(tid, descriptor) as copy:
        # A master reports the other side's settings, and is not bound by them.
        if not os.isatty(copy) or os.fstat(copy).st_rdev == _PTY_MASTER:
            return 0
        _, _, _, modes, _, _, characters = termios.tcgetattr(copy)
    if modes & termios.ICANON or characters[termios.VTIME]:
        return 0
    return min(int(characters[termios.VMIN]), _TERMINAL_CHUNK)


@contextmanager
def _borrowed(tid: int, descriptor: int) -> Iterator[int]:
    pid = int(procfs.status(tid)["Tgid"])
    with open(libc.pidfd_open(pid), "rb", buffering=0) as process:
        copy = libc.syscall(syscalls.PIDFD_GETFD, process.fileno(), descriptor, 0)
    try:
        yield copy
    finally:
        os.close(copy)

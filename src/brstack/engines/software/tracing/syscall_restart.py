"""Hides a stop from the system call that it interrupted.

The kernel restarts most calls by itself. Some fail with EINTR instead, and a long read or
write returns early; alone, a program would see neither without a signal handler.
"""

import errno
import os
import stat
import struct
from contextlib import suppress
from typing import NamedTuple

from brstack.engines import procfs
from brstack.engines.software import libc
from brstack.engines.software.backend import Registers, syscalls
from brstack.engines.software.tracing.memory import Memory

_MEMORY_DEVICES = 1  # the major number of /dev/zero and /dev/urandom
_MSG_PEEK, _MSG_WAITALL = 0x2, 0x100
_MOST_VECTORS = 1024
_MOST_BYTES = 0x7FFF_F000
_MESSAGE_SIZE = 64
_RECEIVING = {syscalls.READ, syscalls.RECVFROM, syscalls.RECVMSG, syscalls.ACCEPT, syscalls.ACCEPT4}
_SENDING = {syscalls.WRITE, syscalls.WRITEV, syscalls.SENDTO, syscalls.SENDMSG}
# Which argument points at a call's timeout, and what the call returns when that runs out.
_TIMESPECS = {
    syscalls.EPOLL_PWAIT2: (3, 0),
    syscalls.IO_GETEVENTS: (4, 0),
    syscalls.RT_SIGTIMEDWAIT: (2, -errno.EAGAIN),
    syscalls.SEMTIMEDOP: (3, -errno.EAGAIN),
}


class Timeout(NamedTuple):
    nanoseconds: int
    result: int


class Remainder(NamedTuple):
    """The rest of a transfer: the call's first four arguments, and the data they may point at."""

    arguments: tuple[int, ...]
    vectors: bytes = b""


def was_interrupted(registers: Registers) -> bool:
    # close has let go of its descriptor by the time that it fails.
    return registers.result == -errno.EINTR and 0 <= registers.call != syscalls.CLOSE


def timeout_of(pid: int, registers: Registers, memory: Memory) -> Timeout | None:
    """A restarted call would wait for all of this again."""
    number, arguments = registers.call, registers.arguments
    if number in (syscalls.EPOLL_WAIT, syscalls.EPOLL_PWAIT):
        milliseconds = arguments[3] % 2**32
        return Timeout(milliseconds * 10**6, 0) if milliseconds < 2**31 else None
    if number in _TIMESPECS:
        index, result = _TIMESPECS[number]
        seconds, nanoseconds = memory.words(arguments[index], 2)
        return Timeout(seconds * 10**9 + nanoseconds, result) if arguments[index] else None
    if number in _RECEIVING | _SENDING:
        with suppress(OSError):
            if nanoseconds := _socket_timeout(pid, arguments[0], number in _RECEIVING):
                return Timeout(nanoseconds, -errno.EAGAIN)
    return None


def remainder_of(tid: int, registers: Registers, memory: Memory, scratch: int) -> Remainder | None:
    """What is left of a transfer that may have been cut short. Vectors will lie at `scratch`."""
    number, done = registers.call, registers.result
    first, second, third, fourth, _ = registers.arguments
    if number < 0 or not 0 < done < _MOST_BYTES:
        return None
    rest = None
    if number == syscalls.GETRANDOM and done < second:
        rest = Remainder((first + done, second - done, third, fourth))
    elif number == syscalls.SENDFILE and done < fourth:
        rest = Remainder((first, second, third, fourth - done))
    elif number in (syscalls.READ, syscalls.WRITE, syscalls.SENDTO, syscalls.RECVFROM):
        if done < third:
            rest = Remainder((first, second + done, third - done, fourth))
    elif number == syscalls.WRITEV:
        if vectors := _vectors_after(memory, second, third, done):
            rest = Remainder((first, scratch, len(vectors) // 16, fourth), vectors)
    elif number == syscalls.SENDMSG:
        words = memory.words(second + 16, 1)[0], memory.words(second + 24, 1)[0]
        # Control data went with the first part.
        if vectors := _vectors_after(memory, *words, done):
            message = struct.pack("16xQQ32x", scratch + _MESSAGE_SIZE, len(vectors) // 16)
            rest = Remainder((first, scratch, third, fourth), message + vectors)
    return rest if rest and _runs_to_the_end(tid, number, registers.arguments) else None


def blocked_call(tid: int) -> tuple[int, tuple[int, ...], int] | None:
    """The number, arguments and address of the call that a thread sleeps in, without waking it."""
    number, *words = procfs.read(tid, "syscall").split()
    if len(words) < 8:
        return None
    *arguments, _, pc = (int(word, 16) for word in words)
    return int(number), tuple(arguments), pc


def is_transferring(tid: int) -> bool:
    """Whether a stop now could cut a read or a write short."""
    call = blocked_call(tid)
    return call is not None and _runs_to_the_end(tid, call[0], call[1])


def _runs_to_the_end(tid: int, number: int, arguments: tuple[int, ...]) -> bool:
    if number == syscalls.RECVFROM:
        return arguments[3] & (_MSG_WAITALL | _MSG_PEEK) == _MSG_WAITALL
    if number == syscalls.GETRANDOM:
        return True
    if number not in _SENDING | {syscalls.READ, syscalls.SENDFILE}:
        return False
    try:
        file = os.stat(f"/proc/{tid}/fd/{arguments[0] % 2**32}")
        flags = int(procfs.read(tid, f"fdinfo/{arguments[0] % 2**32}").split()[3], 8)
    except OSError:
        return False
    if number == syscalls.READ:
        return stat.S_ISCHR(file.st_mode) and os.major(file.st_rdev) == _MEMORY_DEVICES
    interruptible = number == syscalls.SENDFILE or not stat.S_ISREG(file.st_mode)
    return interruptible and not flags & os.O_NONBLOCK


def _vectors_after(memory: Memory, address: int, count: int, done: int) -> bytes:
    words = memory.words(address, 2 * min(count, _MOST_VECTORS))
    rest = b""
    for start, size in zip(words[::2], words[1::2], strict=True):
        if size > done:
            rest += struct.pack("QQ", start + done, size - done)
        done = max(done - size, 0)
    return rest


def _socket_timeout(pid: int, descriptor: int, receiving: bool) -> int:
    import socket

    with open(libc.pidfd_open(pid), "rb", buffering=0) as process:
        copy = libc.syscall(syscalls.PIDFD_GETFD, process.fileno(), descriptor, 0)
    try:
        borrowed = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    with borrowed:
        option = socket.SO_RCVTIMEO if receiving else socket.SO_SNDTIMEO
        seconds, microseconds = struct.unpack(
            "qq", borrowed.getsockopt(socket.SOL_SOCKET, option, 16)
        )
    return int(seconds * 10**9 + microseconds * 10**3)

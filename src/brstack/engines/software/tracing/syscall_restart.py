"""Hides a stop from the system call that it interrupted.

The kernel restarts most calls by itself. Some fail with EINTR instead, and a long read or
write returns early; alone, a program would see neither without a signal handler.
"""

import errno
import os
import stat
import struct
from contextlib import suppress
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from brstack.engines.common import libc, procfs
from brstack.engines.software.backend import Registers, syscalls
from brstack.engines.software.tracing.memory import Memory

if TYPE_CHECKING:
    import socket

_MEMORY_DEVICES = 1  # the major number of /dev/zero and /dev/urandom
_MSG_PEEK, _MSG_DONTWAIT, _MSG_WAITALL = 0x2, 0x40, 0x100
_CURRENT_POSITION = 2**64 - 1
_MOST_VECTORS = 1024
_MOST_BYTES = 0x7FFF_F000
_MESSAGE_SIZE = 64
_FILLING = {syscalls.READ, syscalls.PREAD, syscalls.READV, syscalls.PREADV, syscalls.PREADV2}
_WRITING = {syscalls.WRITE, syscalls.PWRITE, syscalls.WRITEV, syscalls.PWRITEV, syscalls.PWRITEV2}
_SENDING = _WRITING | {syscalls.SENDTO, syscalls.SENDMSG, syscalls.SENDMMSG, syscalls.SENDFILE}
_RECEIVING = _FILLING | {syscalls.RECVFROM, syscalls.RECVMSG, syscalls.RECVMMSG}
_ACCEPTING = {syscalls.ACCEPT, syscalls.ACCEPT4}
# These take a descriptor, and then a buffer or vectors; some then take a position in the file.
_WITH_BUFFER = {syscalls.READ, syscalls.WRITE, syscalls.PREAD, syscalls.PWRITE}
_WITH_BUFFER |= {syscalls.SENDTO, syscalls.RECVFROM}
_WITH_VECTORS = (_FILLING | _WRITING) - _WITH_BUFFER
_WITH_POSITION = (_FILLING | _WRITING) - {
    syscalls.READ,
    syscalls.WRITE,
    syscalls.READV,
    syscalls.WRITEV,
}
# Which argument has a call's MSG_ flags.
_FLAGS_AT = {
    syscalls.SENDTO: 3,
    syscalls.RECVFROM: 3,
    syscalls.SENDMSG: 2,
    syscalls.RECVMSG: 2,
    syscalls.SENDMMSG: 3,
    syscalls.RECVMMSG: 3,
}
# Which argument points at a call's timeout, and what the call returns when that runs out.
_TIMESPECS = {
    syscalls.EPOLL_PWAIT2: (3, 0),
    syscalls.IO_GETEVENTS: (4, 0),
    syscalls.IO_PGETEVENTS: (4, 0),
    syscalls.RT_SIGTIMEDWAIT: (2, -errno.EAGAIN),
    syscalls.SEMTIMEDOP: (3, -errno.EAGAIN),
}


class Harm(IntEnum):
    """What a stop would do to the system call that a thread sleeps in."""

    NONE = 0
    WAKES = 1
    LATE = 2  # its timeout starts again
    CUT_SHORT = 3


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


def timeout_of(pid: int, number: int, arguments: tuple[int, ...], memory: Memory) -> Timeout | None:
    """A restarted call would wait for all of this again."""
    if number in (syscalls.EPOLL_WAIT, syscalls.EPOLL_PWAIT):
        milliseconds = arguments[3] % 2**32
        return Timeout(milliseconds * 10**6, 0) if milliseconds < 2**31 else None
    if number in _TIMESPECS:
        index, result = _TIMESPECS[number]
        seconds, nanoseconds = memory.words(arguments[index], 2)
        return Timeout(seconds * 10**9 + nanoseconds, result) if arguments[index] else None
    is_receiving = number in _RECEIVING or number in _ACCEPTING
    if is_receiving or number in _SENDING or number == syscalls.CONNECT:
        with suppress(OSError):
            if nanoseconds := _socket_timeout(pid, arguments[0], is_receiving):
                failure = errno.EINPROGRESS if number == syscalls.CONNECT else errno.EAGAIN
                return Timeout(nanoseconds, -failure)
    return None


def remainder_of(tid: int, registers: Registers, memory: Memory, scratch: int) -> Remainder | None:
    """What is left of a transfer that may have been cut short. Vectors will lie at `scratch`."""
    number, done = registers.call, registers.result
    first, second, third, fourth, _ = registers.arguments
    if number < 0 or not 0 < done < _MOST_BYTES:
        return None
    if number in _WITH_POSITION and fourth != _CURRENT_POSITION:
        fourth += done
    rest = None
    if number == syscalls.GETRANDOM and done < second:
        rest = Remainder((first + done, second - done, third, fourth))
    elif number == syscalls.SENDFILE and done < fourth:
        rest = Remainder((first, second, third, fourth - done))
    elif number in _WITH_BUFFER and done < third:
        rest = Remainder((first, second + done, third - done, fourth))
    elif number in _WITH_VECTORS:
        if vectors := _vectors_after(memory, second, third, done):
            rest = Remainder((first, scratch, len(vectors) // 16, fourth), vectors)
    elif number in (syscalls.SENDMSG, syscalls.RECVMSG):
        address, count, control = memory.words(second + 16, 3)
        # Control data was sent with the first part. A second receipt would have no room for it.
        is_possible = number == syscalls.SENDMSG or not control
        if is_possible and (vectors := _vectors_after(memory, address, count, done)):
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


def harm_of_stop(pid: int, tid: int, memory: Memory) -> Harm:
    call = blocked_call(tid)
    if call is None:
        return Harm.NONE
    if _runs_to_the_end(tid, call[0], call[1]):
        return Harm.CUT_SHORT
    return Harm.LATE if timeout_of(pid, call[0], call[1], memory) else Harm.WAKES


def _runs_to_the_end(tid: int, number: int, arguments: tuple[int, ...]) -> bool:
    """Whether the call would transfer all that it was asked to, but that a stop cuts it short."""
    if number == syscalls.GETRANDOM:
        return True
    flags = arguments[_FLAGS_AT[number]] if number in _FLAGS_AT else 0
    if flags & _MSG_DONTWAIT or not (number in _SENDING or number in _RECEIVING):
        return False
    if number in _RECEIVING - _FILLING and flags & (_MSG_WAITALL | _MSG_PEEK) != _MSG_WAITALL:
        return False
    try:
        file = os.stat(f"/proc/{tid}/fd/{arguments[0] % 2**32}")
        mode = int(procfs.read(tid, f"fdinfo/{arguments[0] % 2**32}").split()[3], 8)
    except OSError:
        return False
    if number in _FILLING:
        return stat.S_ISCHR(file.st_mode) and os.major(file.st_rdev) == _MEMORY_DEVICES
    if number in _RECEIVING and not _is_stream(tid, arguments[0]):
        return False  # the rest would be another message
    interruptible = number == syscalls.SENDFILE or not stat.S_ISREG(file.st_mode)
    return interruptible and not mode & os.O_NONBLOCK


def _vectors_after(memory: Memory, address: int, count: int, done: int) -> bytes:
    words = memory.words(address, 2 * min(count, _MOST_VECTORS))
    rest = b""
    for start, size in zip(words[::2], words[1::2], strict=True):
        if size > done:
            rest += struct.pack("QQ", start + done, size - done)
        done = max(done - size, 0)
    return rest


def _is_stream(tid: int, descriptor: int) -> bool:
    import socket

    with suppress(OSError), _borrowed(int(procfs.status(tid)["Tgid"]), descriptor) as borrowed:
        return borrowed.type == socket.SOCK_STREAM
    return False


def _socket_timeout(pid: int, descriptor: int, receiving: bool) -> int:
    import socket

    with _borrowed(pid, descriptor) as borrowed:
        option = socket.SO_RCVTIMEO if receiving else socket.SO_SNDTIMEO
        seconds, microseconds = struct.unpack(
            "qq", borrowed.getsockopt(socket.SOL_SOCKET, option, 16)
        )
    return int(seconds * 10**9 + microseconds * 10**3)


def _borrowed(pid: int, descriptor: int) -> "socket.socket":
    import socket

    with open(libc.pidfd_open(pid), "rb", buffering=0) as process:
        copy = libc.syscall(syscalls.PIDFD_GETFD, process.fileno(), descriptor, 0)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise

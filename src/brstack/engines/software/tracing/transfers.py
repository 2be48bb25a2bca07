"""Works out the rest of a system call that a stop has cut short, so that the thread can make it.

A call that moves many bytes, messages or events returns those that it has, once a stop is pending.
Alone, a program would see that only with a signal handler. The two parts' results are added up.
"""

import os
import stat
import struct
from contextlib import suppress
from typing import NamedTuple

from brstack.engines.software.backend import Registers, syscalls
from brstack.engines.software.tracing import descriptors
from brstack.engines.software.tracing.memory import Memory

_MEMORY_DEVICES = 1  # the major number of /dev/zero and /dev/urandom
_MSG_PEEK, _MSG_DONTWAIT, _MSG_WAITALL, _MSG_WAITFORONE = 0x2, 0x40, 0x100, 0x10000
_SPLICE_NONBLOCK = 2
_CURRENT_POSITION = 2**64 - 1
_MOST_VECTORS = 1024
# No call moves more.
_ALL = 0x7FFF_F000
_MESSAGE_SIZE, _MESSAGE_LENGTH_AT, _AIO_EVENT_SIZE = 64, 56, 32
URING_WAITS, URING_HAS_TIMEOUT = 1, 8

_READING = {syscalls.READ, syscalls.PREAD, syscalls.READV, syscalls.PREADV, syscalls.PREADV2}
_WRITING = {syscalls.WRITE, syscalls.PWRITE, syscalls.WRITEV, syscalls.PWRITEV, syscalls.PWRITEV2}
SENDING = _WRITING | {syscalls.SENDTO, syscalls.SENDMSG, syscalls.SENDMMSG, syscalls.SENDFILE}
RECEIVING = _READING | {syscalls.RECVFROM, syscalls.RECVMSG, syscalls.RECVMMSG}
_LISTING = {syscalls.GETDENTS, syscalls.GETDENTS64}
_AIO = {syscalls.IO_GETEVENTS, syscalls.IO_PGETEVENTS}
# These take a descriptor, and then a buffer or vectors; some then take a position in the file.
_WITH_BUFFER = {syscalls.READ, syscalls.WRITE, syscalls.PREAD, syscalls.PWRITE}
_WITH_BUFFER |= {syscalls.SENDTO, syscalls.RECVFROM, *_LISTING}
_WITH_VECTORS = (_READING | _WRITING) - _WITH_BUFFER
_WITH_POSITION = (_READING | _WRITING) - {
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


class Remainder(NamedTuple):
    """The rest of a transfer: the call's arguments, and the data that they may point at."""

    arguments: tuple[int, ...]
    vectors: bytes = b""


def remainder_of(tid: int, registers: Registers, memory: Memory, scratch: int) -> Remainder | None:
    """What is left of a transfer that may have been cut short. Vectors will lie at `scratch`."""
    number, done, arguments = registers.call, registers.result, registers.arguments
    if number == syscalls.IO_URING_ENTER:
        return _rest_of_uring_wait(arguments, done)
    # Looking at the descriptor costs more than seeing that nothing is left.
    if number < 0 or not 0 < done < _ALL or not _rest(number, arguments, done, _ALL, memory, 0):
        return None
    with suppress(OSError):
        wanted = awaited(tid, number, arguments, memory)
        if done < wanted and _can_go_on(tid, number, arguments, done, memory):
            return _rest(number, arguments, done, wanted, memory, scratch)
    return None


def awaited(tid: int, number: int, arguments: tuple[int, ...], memory: Memory) -> int:
    """How much a call waits for, unless it was asked for less. 0 if it returns with any."""
    flags = arguments[_FLAGS_AT[number]] if number in _FLAGS_AT else 0
    if number in _LISTING or number in (syscalls.GETRANDOM, syscalls.COPY_FILE_RANGE):
        return _ALL
    if number in _AIO:
        return 0 if arguments[4] else arguments[1]  # with a timeout, it may have run out
    if number in (syscalls.SPLICE, syscalls.VMSPLICE):
        return _ALL if stat.S_ISFIFO(descriptors.file_of(tid, arguments[0]).st_mode) else 0
    if not (number in SENDING or number in RECEIVING) or flags & (_MSG_DONTWAIT | _MSG_PEEK):
        return 0
    file = descriptors.file_of(tid, arguments[0])
    is_device = stat.S_ISCHR(file.st_mode)
    if number in _READING and is_device and os.major(file.st_rdev) == _MEMORY_DEVICES:
        return _ALL
    if stat.S_ISREG(file.st_mode) and number != syscalls.SENDFILE:
        return 0
    if not descriptors.is_blocking(tid, arguments[0]):
        return 0
    if number in SENDING:
        return _ALL
    if number == syscalls.RECVMMSG:
        has_run_out = arguments[4] and not any(memory.words(arguments[4], 2))
        return 0 if flags & _MSG_WAITFORONE or has_run_out else _ALL
    if is_device:
        return descriptors.terminal_minimum(tid, arguments[0])
    return _awaited_from_socket(tid, arguments[0], flags) if stat.S_ISSOCK(file.st_mode) else 0


def _awaited_from_socket(tid: int, descriptor: int, flags: int) -> int:
    import socket

    with descriptors.borrowed_socket(tid, descriptor) as borrowed:
        if borrowed.type != socket.SOCK_STREAM:
            return 0  # the rest would be another message
        least = borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT)
    return _ALL if flags & _MSG_WAITALL else least if least > 1 else 0


def _can_go_on(
    tid: int, number: int, arguments: tuple[int, ...], done: int, memory: Memory
) -> bool:
    """Whether a second call would carry on just where the first has stopped."""
    if number == syscalls.SENDMMSG:
        last = arguments[1] + (done - 1) * _MESSAGE_SIZE
        sent = memory.words(last + _MESSAGE_LENGTH_AT, 1)[0] % 2**32
        return not _vectors_between(memory, _vectors_of(memory, last), sent, _ALL)
    if number not in (syscalls.RECVMSG, syscalls.RECVMMSG):
        return True
    import socket

    with descriptors.borrowed_socket(tid, arguments[0]) as borrowed:
        if number == syscalls.RECVMMSG:
            # The kernel has kept the interruption as the socket's next error. This clears it.
            borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            return True
        # The kernel has overwritten the size of the room for control data, so the rest has none.
        control, received = memory.words(arguments[1] + 32, 2)
        return not control or not (received or borrowed.family == socket.AF_UNIX)


def _rest(
    number: int, arguments: tuple[int, ...], done: int, wanted: int, memory: Memory, scratch: int
) -> Remainder | None:
    """The call that goes on from `done` units up to `wanted`, if the first was asked for more."""
    first, second, third, fourth, fifth, sixth = arguments
    left, vectors = 0, b""
    if number in _WITH_POSITION and fourth != _CURRENT_POSITION:
        fourth += done
    if number == syscalls.GETRANDOM:
        first, second = first + done, (left := second - done)
    elif number == syscalls.SENDFILE:
        fourth = left = fourth - done
    elif number == syscalls.COPY_FILE_RANGE:
        fifth = left = fifth - done
    elif number == syscalls.SPLICE:  # it does not wait for a pipe that it has emptied
        fifth, sixth = (left := fifth - done), sixth | _SPLICE_NONBLOCK
    elif number in _AIO:
        second, third, fourth = (
            (left := second - done),
            third - done,
            fourth + done * _AIO_EVENT_SIZE,
        )
    elif number in (syscalls.SENDMMSG, syscalls.RECVMMSG):
        second += done * _MESSAGE_SIZE
        third = left = min(third % 2**32, _MOST_VECTORS) - done
    elif number in _WITH_BUFFER:
        second, third = second + done, (left := min(third, wanted) - done)
    elif number in _WITH_VECTORS or number == syscalls.VMSPLICE:
        vectors = _vectors_between(memory, (second, third), done, wanted)
        second, third = scratch, (left := len(vectors) // 16)
        fourth |= _SPLICE_NONBLOCK * (number == syscalls.VMSPLICE)
    elif number in (syscalls.SENDMSG, syscalls.RECVMSG):
        # Any control data went with the first part.
        vectors = _vectors_between(memory, _vectors_of(memory, second), done, wanted)
        second, left = scratch, len(vectors) // 16
        vectors = struct.pack("16xQQ32x", scratch + _MESSAGE_SIZE, left) + vectors
    return Remainder((first, second, third, fourth, fifth, sixth), vectors) if left > 0 else None


def _rest_of_uring_wait(arguments: tuple[int, ...], submitted: int) -> Remainder | None:
    """It returns what it has submitted, whether or not it has waited for the completions."""
    ring, submissions, completions, flags, *rest = arguments
    is_waiting = completions % 2**32 and flags & (URING_WAITS | URING_HAS_TIMEOUT) == URING_WAITS
    if is_waiting and submitted == submissions % 2**32:
        return Remainder((ring, 0, completions, flags, *rest))
    return None


def _vectors_of(memory: Memory, message: int) -> tuple[int, ...]:
    return memory.words(message + 16, 2)


def _vectors_between(memory: Memory, vectors: tuple[int, ...], start: int, end: int) -> bytes:
    """Takes the address and count of some iovecs. Returns the iovecs for a part of their bytes."""
    address, count = vectors
    words = memory.words(address, 2 * min(count, _MOST_VECTORS))
    part, at = b"", 0
    for base, size in zip(words[::2], words[1::2], strict=True):
        low, high = max(start - at, 0), min(end - at, size)
        if low < high:
            part += struct.pack("QQ", base + low, high - low)
        at += size
    return part

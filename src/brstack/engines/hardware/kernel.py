"""The perf_event_open system call and the operations on its descriptors."""

import ctypes
import errno
import fcntl
import os
import struct
from typing import NamedTuple

from brstack.arch.processors import processor_named
from brstack.formats.perf_data.abi import ReadFormat
from brstack.formats.perf_data.attr import Attr

EVERY_PROCESS = -1
# Bits of perf_event_attr that matter only to a recorder.
ENABLE_ON_EXEC = 1 << 12
BUILD_ID = 1 << 34
READ_LOST = ReadFormat.LOST

_HOST = processor_named(os.uname().machine)
_CLOSE_ON_EXEC = 8
_CONFIG1_OFFSET = 56
_IOCTL = (_HOST.ioctl_none if _HOST else 0) | ord("$") << 8
_ENABLE, _DISABLE, _SET_OUTPUT = _IOCTL, _IOCTL | 1, _IOCTL | 5


class KernelAttr(NamedTuple):
    """An event to open: its perf_event_attr, and the CPUs to open it on."""

    attr: Attr
    cpus: tuple[int, ...]
    config1: int = 0
    config2: int = 0

    def pack(self) -> bytearray:
        packed = bytearray(self.attr.pack())
        struct.pack_into("=2Q", packed, _CONFIG1_OFFSET, self.config1, self.config2)
        return packed


_syscall = ctypes.CDLL(None, use_errno=True).syscall


def open_event(event: KernelAttr, tid: int, cpu: int) -> int:
    if _HOST is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    number = ctypes.c_long(_HOST.system_call("perf_event_open"))
    packed = ctypes.create_string_buffer(bytes(event.pack()))
    arguments = map(ctypes.c_long, (tid, cpu, -1, _CLOSE_ON_EXEC))
    descriptor: int = _syscall(number, packed, *arguments)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def probe(event: KernelAttr, tid: int) -> int:
    """The error number that opening the event gives, or 0. It is never enabled."""
    try:
        os.close(open_event(event, tid, event.cpus[0]))
    except OSError as error:
        return error.errno or errno.EINVAL
    return 0


def clear_branch_buffers(event: KernelAttr) -> None:
    """Makes POWER's driver forget the last recording, by running the event here on every CPU.

    It keeps a CPU's buffer if the new events' context has the address that the last one had, and
    the first stacks would then hold another program's branches. Open the real events first.
    """
    allowed = os.sched_getaffinity(0)
    descriptor = open_event(event, 0, -1)
    try:
        set_enabled(descriptor, True)
        for cpu in allowed:
            os.sched_setaffinity(0, {cpu})
    finally:
        os.close(descriptor)
        os.sched_setaffinity(0, allowed)


def set_enabled(descriptor: int, enabled: bool) -> None:
    fcntl.ioctl(descriptor, _ENABLE if enabled else _DISABLE, 0)


def share_ring(descriptor: int, owner: int) -> None:
    fcntl.ioctl(descriptor, _SET_OUTPUT, owner)


def lost_records(descriptor: int) -> int:
    """For an event that was opened with READ_LOST."""
    return int.from_bytes(os.read(descriptor, 16)[8:], "little")

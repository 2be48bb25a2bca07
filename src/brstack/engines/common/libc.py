"""The C library's calls that Python does not wrap, or that conda's builds of it leave out."""

import ctypes
import os
from collections.abc import Callable

_libc = ctypes.CDLL(None, use_errno=True)


def _wrap(name: str, argument_count: int, result: type = ctypes.c_long) -> Callable[..., int]:
    function = _libc[name]
    function.argtypes = [ctypes.c_ulong] * argument_count
    function.restype = result

    def call(*arguments: int) -> int:
        value: int = function(*arguments)
        if value == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return value

    return call


ptrace = _wrap("ptrace", 4)
syscall = _wrap("syscall", 4)
mmap = _wrap("mmap", 6)
munmap = _wrap("munmap", 2, ctypes.c_int)
shmget = _wrap("shmget", 3, ctypes.c_int)
shmat = _wrap("shmat", 3)
shmctl = _wrap("shmctl", 3, ctypes.c_int)
personality = _wrap("personality", 1, ctypes.c_int)
_memfd_create = _wrap("memfd_create", 2, ctypes.c_int)
_long_syscall = _wrap("syscall", 5)
# These are the same on every processor.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN, _MFD_CLOEXEC = 424, 434, 1


def memfd_create(name: str) -> int:
    text = ctypes.create_string_buffer(name.encode())
    return _memfd_create(ctypes.addressof(text), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    return _long_syscall(_PIDFD_OPEN, pid, 0, 0, 0)


def pidfd_send_signal(descriptor: int, number: int) -> None:
    _long_syscall(_PIDFD_SEND_SIGNAL, descriptor, number, 0, 0)


def view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")

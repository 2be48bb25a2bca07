"""The C library's calls that Python does not wrap."""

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


def view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")

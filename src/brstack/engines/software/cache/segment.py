"""Memory that the supervisor shares with recorded processes.

It is System V shared memory, because that takes no descriptor from a process and no room under its
file size limit, and needs no path that the process can reach.
"""

import ctypes
import os
import struct

from brstack.engines.common import libc

READ_ONLY, REMAP, EXECUTABLE = 0o10000, 0o40000, 0o100000
_IPC_RMID, _IPC_SET, _IPC_STAT = 0, 1, 2
_NO_RESERVE = 0o10000
_PRIVATE, _PUBLIC = 0o700, 0o644
_DESCRIPTION_SIZE, _ATTACHMENTS_AT = 112, 88


class NoSharedMemory(OSError):
    """The kernel would not make a segment."""


class SharedSegment:
    """A piece of System V shared memory.

    It is gone once nobody has it mapped. Only the recorder's user can map it, unless lent.
    """

    def __init__(self, size: int, is_public: bool = False) -> None:
        """Anyone may read a public one. It outlasts the interpreter, for the kernel to mark."""
        self.size, self.address, self.is_public = size, 0, is_public
        # Who it was last lent to, and how many loans are out.
        self.borrower, self._loans = (0, 0), 0
        try:
            self.id = libc.shmget(0, size, (_PUBLIC if is_public else _PRIVATE) | _NO_RESERVE)
            try:
                self.address = libc.shmat(self.id, 0, 0)
            finally:
                libc.shmctl(self.id, _IPC_RMID, 0)
        except OSError as error:
            raise NoSharedMemory(error.errno, error.strerror) from None

    def __del__(self) -> None:
        if self.address and not self.is_public:
            libc.munmap(self.address, self.size)

    @property
    def attachments(self) -> int:
        """Ours is one."""
        description = ctypes.create_string_buffer(_DESCRIPTION_SIZE)
        libc.shmctl(self.id, _IPC_STAT, ctypes.addressof(description))
        return int(struct.unpack_from("Q", description, _ATTACHMENTS_AT)[0])

    def lend(self, uid: int, gid: int, is_writable: bool) -> None:
        """An owner could give itself any right, so what must stay read-only is lent to a group."""
        self.borrower = uid, gid
        self._loans += 1
        self._set(*((uid, gid, _PRIVATE) if is_writable else (os.geteuid(), gid, 0o750)))

    def take_back(self) -> None:
        self._loans -= 1
        if not self._loans:
            self._set(os.geteuid(), os.getegid(), _PRIVATE)

    def _set(self, uid: int, gid: int, mode: int) -> None:
        fields = struct.pack("4xII8xI", uid, gid, mode)
        description = ctypes.create_string_buffer(fields, _DESCRIPTION_SIZE)
        libc.shmctl(self.id, _IPC_SET, ctypes.addressof(description))

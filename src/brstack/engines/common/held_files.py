"""Keeps a recorded process's files within reach, without getting in that process's way.

An open file keeps its file system from being unmounted, and a recorder hears of an exit too late
to close it in time.
"""

import errno
import os
import resource
from contextlib import suppress
from stat import S_IFMT

from brstack.engines.common import procfs
from brstack.engines.common.process_files import beneath, path_of


class Held:
    """Keeps a file or folder within reach after it is deleted, or its container has gone.

    It takes over an O_PATH descriptor, and raises OSError if half of those allowed are in use.
    """

    _descriptor = -1

    def __init__(self, descriptor: int) -> None:
        if descriptor > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
            os.close(descriptor)
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        self._descriptor = descriptor
        self.path = path_of(descriptor)

    @classmethod
    def at(cls, path: str) -> "Held":
        return cls(os.open(path, os.O_PATH))

    def blocks_unmount(self, pid: int) -> bool:
        """Nobody unmounts our own root, or the root of that process's mount namespace."""
        if self._mount() == Held.at("/")._mount():
            return False
        with suppress(OSError):
            root = Held.at(f"/proc/{pid}/root")
            return os.readlink(root.path) != "/" or root._mount() != self._mount()
        return True

    def _mount(self) -> str:
        return procfs.parse_status(procfs.read(os.getpid(), f"fdinfo/{self._descriptor}"))["mnt_id"]

    def __del__(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)


class Bookmark:
    """Finds a process's file or folder again, by its path wherever holding it could do harm.

    What only a container can see has no path here, and is held all the same.
    """

    def __init__(self, found: Held, pid: int) -> None:
        self._path, self._status = os.readlink(found.path), os.stat(found.path)
        self._held: Held | None = found
        if found.blocks_unmount(pid):
            with suppress(OSError):
                self._find()
                self._held = None

    def open(self) -> Held:
        """Raises OSError if it has gone."""
        return self._held or self._find()

    def read(self, offset: int, size: int) -> bytes:
        """Empty if it has gone."""
        with suppress(OSError):
            found = self.open()
            with open(found.path, "rb", 0) as file:
                return os.pread(file.fileno(), size, offset)
        return b""

    def _find(self) -> Held:
        found = Held(beneath("/", self._path))
        status = os.stat(found.path)
        # A new file may get an old one's number, and opening a FIFO would wait for ever.
        if not os.path.samestat(status, self._status) or S_IFMT(
            status.st_mode ^ self._status.st_mode
        ):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return found

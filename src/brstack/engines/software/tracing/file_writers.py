"""Knows which files the recorded processes can write to, and so which code can change unseen."""

import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from brstack.engines.common import procfs
from brstack.engines.common.procfs import Area

# A device and an inode.
FileId = tuple[int, int]

_MANY_FILES = 100_000
_MEMORY_FILE = re.compile(r"/(\d+)/mem$")


class FileWriters:
    """The files that recorded processes have open for writing.

    Opens are reported and closes are not, so a file that was once opened is looked for.
    """

    def __init__(self, processes: Callable[[], Iterable[int]]) -> None:
        """`processes` gives a thread of each."""
        self._processes = processes
        self._opened: set[FileId] = set()
        self._most_opened = _MANY_FILES
        self._run: set[int] = set()

    def note_code(self, area: Area) -> None:
        self._run.add(area.inode)

    def has_run(self, file: FileId) -> bool:
        """Whether it may have been translated."""
        return file[1] in self._run

    def note(self, tid: int, descriptor: int) -> FileId | int | None:
        """Takes a descriptor that was opened for writing.

        Returns its file; or, for /proc/PID/mem, that id; or None for anything else.
        """
        path = f"/proc/{tid}/fd/{descriptor}"
        with suppress(OSError):
            file = os.stat(path)
            if not stat.S_ISREG(file.st_mode):
                return None
            if not file.st_size and (memory := _MEMORY_FILE.search(os.readlink(path))):
                return int(memory[1]) if file.st_dev == os.stat("/proc").st_dev else tid
            if len(self._opened) >= self._most_opened:
                self._forget_closed()
            self._opened.add((file.st_dev, file.st_ino))
            return file.st_dev, file.st_ino
        return None

    def may_write(self, file: FileId, area: Area) -> bool:
        """Whether some process has the file, of which this is a mapping, open for writing."""
        if file not in self._opened:
            return False
        for tid in self._processes():
            if any(self.note(tid, each) == file for each in writable_descriptors(tid)):
                return True
            with suppress(OSError):
                mapped = (each for each in procfs.areas(tid) if "s" in each.permissions)
                if any(each[4:7] == area[4:7] for each in mapped):
                    return True
        self._opened.remove(file)
        return False

    def note_mappings(self, tid: int) -> None:
        """For a process that may have mapped a file, and closed it, before we came."""
        for area in procfs.areas(tid):
            if area.permissions[1::2] == "ws" and area.inode:
                with suppress(OSError):
                    file = os.stat(f"/proc/{tid}/root{area.path}")
                    self._opened.add((file.st_dev, file.st_ino))

    def _forget_closed(self) -> None:
        self._opened, self._most_opened = set(), sys.maxsize
        for tid in self._processes():
            with suppress(OSError):
                self.note_mappings(tid)
            for descriptor in writable_descriptors(tid):
                self.note(tid, descriptor)
        self._most_opened = len(self._opened) + _MANY_FILES


def writable_descriptors(tid: int) -> Iterator[int]:
    with suppress(OSError), os.scandir(f"/proc/{tid}/fd") as links:
        for link in links:
            with suppress(OSError):
                if link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                    yield int(link.name)

"""The guest's whole file system: copies of the host's files, in an initramfs.

Each file has its real path on the host, so that the recording's mappings hold there too. The
paths by which the command and its loader ask for files are links to those.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from brstack.engines.emulator.libraries import Libraries
from brstack.engines.emulator.program import Program
from brstack.model.errors import CommandError, UsageError

MOST_BYTES = 1 << 30
MOUNTS = {"/proc": "proc", "/sys": "sysfs", "/dev": "devtmpfs"}
_MOUNTED = tuple(f"{folder}/" for folder in MOUNTS)
_CONSOLE = 5, 1


class GuestFiles:
    """Gathers the host's files that the command needs, and writes them as an initramfs."""

    def __init__(self, program: Program, copies: Iterable[str]) -> None:
        self.size = 0
        self.copied: set[str] = set()
        self._folders = {"/tmp", *MOUNTS}
        self._links: dict[str, str] = {}
        self._sysroot = program.sysroot
        self._libraries = Libraries(program)
        self._add_folders(os.getcwd())
        for path in program.files:
            self._add_with_libraries(path)
        if self._libraries.missing:
            raise CommandError(self._libraries.complaint)
        for path in _named_files(program.arguments[1:]):
            self._add_with_libraries(path)
        for path in copies:
            self._add_tree(path)
        for name, library in self._libraries.found.items():
            # The guest has no loader's cache, so each is also in the folders that need none.
            usual = [] if "/" in name else [f"/lib/{name}", f"/lib64/{name}"]
            self._add(library.file, library.path, *usual)

    def write(self, archive: BinaryIO, programs: dict[str, bytes]) -> None:
        """Writes the archive in cpio's `newc` form, beginning with some files of our own."""
        for path, data in programs.items():
            _write_entry(archive, path, stat.S_IFREG | 0o700, data)
        for path in sorted(self._folders):
            _write_entry(archive, path, stat.S_IFDIR | (0o1777 if path == "/tmp" else 0o755))
        _write_entry(archive, "/dev/console", stat.S_IFCHR | 0o600, device=_CONSOLE)
        for path in sorted(self.copied):
            with open(path, "rb") as file:
                mode = stat.S_IFREG | os.fstat(file.fileno()).st_mode & 0o777
                _write_entry(archive, path, mode, file.read())
        for path, target in self._links.items():
            if path not in self.copied and path not in self._folders:
                _write_entry(archive, path, stat.S_IFLNK | 0o777, os.fsencode(target))
        _write_entry(archive, "TRAILER!!!", 0)

    def _add_tree(self, path: str) -> None:
        if os.path.isfile(path):
            return self._add_with_libraries(path)
        if not os.path.isdir(path) or f"{os.path.realpath(path)}/".startswith(_MOUNTED):
            raise UsageError(f"cannot copy {path} to the guest: it is no ordinary file or folder")
        for folder, subfolders, names in os.walk(os.path.abspath(path)):
            self._add_folders(folder)
            for entry in (os.path.join(folder, name) for name in subfolders + names):
                if os.path.isfile(entry) and not os.path.realpath(entry).startswith(_MOUNTED):
                    self._add_with_libraries(entry)
                elif os.path.islink(entry):
                    self._links.setdefault(entry, os.readlink(entry))

    def _add_with_libraries(self, path: str) -> None:
        self._add(path, os.path.join(os.getcwd(), path))
        self._libraries.add(path)

    def _add(self, file: str, *paths: str) -> None:
        real = os.path.realpath(file)
        if real not in self.copied:
            self.copied.add(real)
            self.size += os.path.getsize(real)
        if self.size > MOST_BYTES:
            raise UsageError(f"with {file}, the guest's files come to over {MOST_BYTES >> 30} GiB")
        for path in (real, *paths):
            in_sysroot = self._sysroot and path.startswith(f"{self._sysroot}/")
            for spelling in (path, path.removeprefix(self._sysroot)) if in_sysroot else (path,):
                self._add_folders(os.path.dirname(spelling))
                self._links.setdefault(os.path.normpath(spelling), real)

    def _add_folders(self, path: str) -> None:
        while path.strip("/"):
            self._folders.add(os.path.normpath(path))
            path = os.path.dirname(path)


def _named_files(arguments: Iterable[str]) -> Iterator[str]:
    for argument in arguments:
        for path in {argument, argument.partition("=")[2]}:
            is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
            if is_readable and not os.path.realpath(path).startswith(_MOUNTED):
                yield path


def _write_entry(
    archive: BinaryIO, path: str, mode: int, data: bytes = b"", device: tuple[int, int] = (0, 0)
) -> None:
    name = os.fsencode(path) + b"\0"
    numbers = 0, mode, 0, 0, 1, 0, len(data), 0, 0, *device, len(name), 0
    header = b"070701" + b"%08x" * len(numbers) % numbers + name
    archive.writelines((header, bytes(-len(header) % 4), data, bytes(-len(data) % 4)))

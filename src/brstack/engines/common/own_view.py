"""Lets a recorder that follows a process's code read it from that process's own files."""

import io
import os
from contextlib import suppress
from functools import cached_property
from typing import BinaryIO, cast

from brstack.engines.common.held_files import Bookmark, Held
from brstack.engines.common.process_files import mapped_file
from brstack.engines.common.request import Request
from brstack.model.binary import Binary, Stamp
from brstack.model.events import Event, Exit, Fork, Mapping
from brstack.symbols.files import BuildFiles
from brstack.symbols.image import ElfImage, Image
from brstack.symbols.options import DEFAULT_OPTIONS
from brstack.symbols.spaces import AddressSpaces


class _MappedFile(io.RawIOBase):
    """One binary, as a file that can be read while some process in `users` has it mapped."""

    def __init__(self) -> None:
        self.users: set[int] = set()
        self.bookmark: Bookmark | None = None
        self.size = self._at = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._at = offset + (self.size if whence == os.SEEK_END else 0)
        return self._at

    def read(self, size: int = -1, /) -> bytes:
        return self.bookmark.read(self._at, size) if self.bookmark else b""


class _OwnImage(ElfImage):
    """Never looks at its path, which may mean another file here."""

    def __init__(self, binary: Binary, file: _MappedFile) -> None:
        super().__init__(binary, DEFAULT_OPTIONS)
        self._file = cast(BinaryIO, file)

    @cached_property
    def files(self) -> BuildFiles:
        return BuildFiles(self.path, [], self.build_id, self.options, self._file)


class OwnSpaces(AddressSpaces):
    """The address spaces of processes that are running now, perhaps in containers.

    `may_look_here` lets the recorder's own root stand for that of a process that has ended.
    """

    def __init__(self, may_look_here: bool, release: str = "") -> None:
        super().__init__({}, DEFAULT_OPTIONS, release, stamp=Stamp())
        self._may_look_here = may_look_here
        self._files: dict[Binary, _MappedFile] = {}
        self._mapped: dict[int, set[_MappedFile]] = {}

    def apply(self, event: Event) -> None:
        if isinstance(event, Mapping) and event.pid > 0 and _is_file(event):
            self._take(event)
        super().apply(event)
        if isinstance(event, Fork) and event.pid != event.parent_pid and not event.is_synthetic:
            for file in self._mapped.get(event.parent_pid, ()):
                self._use(event.pid, file)
        elif isinstance(event, Exit) and not self.has_threads(event.pid):
            for file in self._mapped.pop(event.pid, ()):
                file.users.discard(event.pid)
                if not file.users:
                    file.bookmark = None

    def _take(self, mapping: Mapping) -> None:
        file = self._files.setdefault(self._binary_of(mapping), _MappedFile())
        self._use(mapping.pid, file)
        with suppress(OSError):
            if file.bookmark:
                file.bookmark.open()
                return
        with (
            suppress(OSError),
            mapped_file(mapping, may_look_here=self._may_look_here) as path,
        ):
            file.size = os.stat(path).st_size
            file.bookmark = Bookmark(Held.at(path), mapping.pid)

    def _use(self, pid: int, file: _MappedFile) -> None:
        file.users.add(pid)
        self._mapped.setdefault(pid, set()).add(file)

    def _image(self, binary: Binary) -> Image:
        file = self._files.get(binary)
        return super()._image(binary) if file is None else _OwnImage(binary, file)


def traced_spaces(request: Request, release: str) -> AddressSpaces:
    """For following a trace as it is recorded. A guest's processes have no files here to open."""
    if request.kernel:
        return AddressSpaces({}, release=release)
    return OwnSpaces(not request.pids, release)


def _is_file(mapping: Mapping) -> bool:
    return mapping.path.startswith("/") and not mapping.is_anonymous

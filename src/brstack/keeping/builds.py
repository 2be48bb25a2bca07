"""Takes hold of the binaries that are mapped, and copies them to perf's build-id cache."""

import os
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from weakref import WeakValueDictionary

from brstack.engines.common.process_files import mapped_file
from brstack.engines.common.request import Notify
from brstack.formats.background import Background
from brstack.keeping.descriptors import Held
from brstack.model.errors import FormatError
from brstack.model.events import Mapping
from brstack.symbols import build_id_cache
from brstack.symbols.checksum import checksum
from brstack.symbols.elf import Elf


class Build:
    """A binary that has yet to be kept. `key` is its build id, or else its checksum."""

    def __init__(self, mapping: Mapping, file: Held | None) -> None:
        self.mapping, self.file = mapping, file
        self.key = mapping.build_id or mapping.checksum


class Builds:
    """A file is held from when it is mapped, since it may be gone by its first sample.

    The copying has a thread of its own. A guest's processes are not this machine's, and their files
    are copies of those at the same paths here.
    """

    def __init__(self, cache: str, may_look_here: bool, is_guest: bool, notify: Notify) -> None:
        self._may_look_here, self._is_guest, self._notify = may_look_here, is_guest, notify
        self._cache = cache
        self._waiting: WeakValueDictionary[bytes, Build] = WeakValueDictionary()
        self._kept: set[bytes] = set()
        self._checksums: dict[tuple[int, ...], bytes] = {}
        self._background = Background(1 << 30)
        self._failures: list[str] = []

    def with_checksum(self, mapping: Mapping) -> Mapping:
        """For the mapping of a file with no build id."""
        with suppress(OSError), self._find(mapping) as path:
            status = os.stat(path)
            version = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
            if version not in self._checksums:
                self._checksums[version] = b""
                with suppress(FormatError), Elf.open(path) as elf:
                    self._checksums[version] = b"" if elf.build_id else checksum(elf)
            return mapping._replace(checksum=self._checksums[version])
        return mapping

    def waiting(self, mapping: Mapping) -> Build | None:
        """None if there is nothing to keep, or nothing more."""
        key = mapping.build_id or mapping.checksum
        if not key or key in self._kept:
            return None
        build = self._waiting.get(key)
        if build is None:
            build = self._waiting[key] = Build(mapping, None)
        if build.file is None:
            build.mapping, build.file = mapping, self._hold(mapping)
        return build

    def keep(self, build: Build) -> None:
        if build.key in self._kept:
            return
        if file := build.file or self._hold(build.mapping):
            self._kept.add(build.key)
            self._background.add(partial(self._copy, file, build.mapping.path, build.key), 1)
        build.file = None

    def finish(self) -> None:
        self._background.finish()
        if self._failures:
            more = f" and {len(self._failures) - 1} more" if self._failures[1:] else ""
            self._notify(f"{self._cache} did not take {self._failures[0]}{more}")

    def _find(self, mapping: Mapping) -> AbstractContextManager[str]:
        if self._is_guest:
            return nullcontext(mapping.path)
        return mapped_file(mapping, may_look_here=self._may_look_here)

    def _hold(self, mapping: Mapping) -> Held | None:
        with suppress(OSError), self._find(mapping) as path:
            return Held.at(path)
        return None

    def _copy(self, file: Held, path: str, key: bytes) -> None:
        path = path.removesuffix(" (deleted)")
        try:
            build_id_cache.keep_binary(self._cache, file.path, path, key)
        except FormatError:
            self._failures.append(f"{path} (it has changed)")
        except OSError as error:
            self._failures.append(f"{path} ({error.strerror})")

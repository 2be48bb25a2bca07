"""Takes hold of the binaries that are mapped, and copies them to perf's build-id cache."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from weakref import WeakValueDictionary

from brstack.engines.common.held_files import Held
from brstack.engines.common.process_files import mapped_file
from brstack.engines.common.request import Notify, Request
from brstack.formats.background import Background
from brstack.model.errors import FormatError
from brstack.model.events import Mapping
from brstack.symbols import build_id_cache
from brstack.symbols.checksum import checksum
from brstack.symbols.elf import Elf
from brstack.symbols.files import VDSO, own_vdso
from brstack.symbols.kernel import KERNEL, read_own


class Build:
    """A binary that has yet to be kept. `key` is its build id, or else its checksum."""

    def __init__(self, mapping: Mapping, file: Held | None) -> None:
        self.mapping, self.file = mapping, file
        self.key = mapping.build_id or mapping.checksum


class Builds:
    """A file is held from when it is mapped, since it may be gone by its first sample.

    Where that could block an unmount, it is copied at once instead. But a whole machine maps much
    that never runs, so then it is sought again at its first sample.

    The copying has a thread of its own. A guest's processes are not this machine's, and their files
    are copies of those at the same paths here.
    """

    def __init__(self, cache: str, request: Request, notify: Notify) -> None:
        self._cache, self._request, self._notify = cache, request, notify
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
            if build.file and build.file.blocks_unmount(mapping.pid):
                if not self._request.all_cpus:
                    self.keep(build)
                    return None
                build.file = None
        return build

    def keep(self, build: Build) -> None:
        if build.key in self._kept:
            return
        if file := build.file or self._hold(build.mapping):
            self._kept.add(build.key)
            self._background.add(partial(self._copy, file, build.mapping.path, build.key), 1)
        build.file = None

    def with_vdso_id(self, mapping: Mapping) -> Mapping:
        """Every 64-bit process has the same vDSO, which lasts only as long as its kernel."""
        for vdso in own_vdso() if mapping.start >> 32 else ():
            if self._cache and vdso.build_id and vdso.build_id not in self._kept:
                contents = partial(vdso.read, 0, vdso.size)
                self._keep_of_kernel(VDSO, vdso.build_id, contents)
            return mapping._replace(build_id=vdso.build_id)
        return mapping

    def keep_kallsyms(self, build_id: bytes) -> None:
        if self._cache and build_id and build_id not in self._kept:
            self._keep_of_kernel(KERNEL, build_id, partial(read_own, "/proc/kallsyms"))

    def _keep_of_kernel(self, name: str, build_id: bytes, contents: Callable[[], bytes]) -> None:
        def copy() -> None:
            try:
                build_id_cache.keep_of_kernel(self._cache, name, build_id, contents())
            except OSError as error:
                self._failures.append(f"{name} ({error.strerror})")

        self._kept.add(build_id)
        self._background.add(copy, 1)

    def finish(self) -> None:
        self._background.finish()
        if self._failures:
            more = f" and {len(self._failures) - 1} more" if self._failures[1:] else ""
            self._notify(f"{self._cache} did not take {self._failures[0]}{more}")

    def _find(self, mapping: Mapping) -> AbstractContextManager[str]:
        if self._request.kernel:
            return nullcontext(mapping.path)
        return mapped_file(mapping, may_look_here=not self._request.is_attached)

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

"""Finds the files of one build: the binary itself, and its separate debug file."""

import os
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import BinaryIO

from brstack.model.binary import Stamp
from brstack.model.errors import FormatError, warn
from brstack.symbols import build_id_cache
from brstack.symbols.checksum import checksum
from brstack.symbols.elf import SHF_EXECINSTR, SHT_NOBITS, Elf, Segment, string_at
from brstack.symbols.options import SymbolOptions

VDSO = "[vdso]"
_DEBUG_ROOT = "/usr/lib/debug"
_CHECKSUM_STEP = 1 << 22


def canonical_id(build_id: bytes) -> bytes:
    """perf keeps 20 bytes of a longer id, and older versions pad a shorter one with zeros."""
    build_id = build_id[:20]
    while build_id.endswith(b"\0\0\0\0"):
        build_id = build_id[:-4]
    return build_id


def cache_folder(build_id: bytes) -> str:
    """Where perf's build-id cache keeps a build's files."""
    return f"{build_id_cache.cache_root()}/{_by_id(build_id)}"


def _by_id(build_id: bytes) -> str:
    return f".build-id/{build_id[:1].hex()}/{build_id[1:].hex()}"


def has_section(elf: Elf, *names: str) -> bool:
    return any(s.name in names and s.kind != SHT_NOBITS for s in elf.sections)


def has_code(elf: Elf) -> bool:
    """A debug file has the binary's headers, and none of its code."""
    code = [section for section in elf.sections if section.flags & SHF_EXECINSTR]
    return not code or any(section.kind != SHT_NOBITS for section in code)


def open_elf(path: str) -> Elf | None:
    try:
        with Elf.open(path) as elf:
            _ = elf.build_id, elf.segments, elf.sections
    except (OSError, FormatError):
        return None
    return elf


class BuildFiles:
    """The files that belong to one recorded image. A file of another build is never offered.

    `paths` are where the recorded machine may have kept the binary. Without a recorded build id,
    the first of them with the recorded `checksum` sets it, or with no checksum the first that
    suits the `stamp`. `contents` is the binary itself, where no path leads to it.
    """

    def __init__(
        self,
        name: str,
        paths: list[str],
        build_id: bytes,
        options: SymbolOptions,
        contents: bytes | BinaryIO = b"",
        checksum: bytes = b"",
        stamp: Stamp | None = None,
    ) -> None:
        # With --symfs, the user has said where the recorded files are.
        self._checksum, self._stamp = checksum, None if options.symfs else stamp
        self._contents = contents
        self._name = name
        self._root = (options.symfs or "").rstrip("/")
        self._paths = paths
        self._given = options.binaries
        self._build_id = build_id
        self._open = cache(open_elf)

    @cached_property
    def binary(self) -> Elf | None:
        """The file with the code."""
        return self._first(has_code) or self._download("executable")

    @cached_property
    def symbols(self) -> Elf | None:
        """The file with the most names."""
        found = self._first(lambda elf: has_section(elf, ".symtab"))
        found = found or self._download("debuginfo") or self.binary
        return found or self._warn_of_other_build()

    @cached_property
    def debug_info(self) -> Elf | None:
        found = self._first(lambda elf: has_section(elf, ".debug_info", ".zdebug_info"))
        return found or self._download("debuginfo")

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        if binary := self._first(has_code):
            return binary.segments
        found = self.binary or self.symbols
        if found is None:
            return ()
        return found.segments if has_code(found) else tuple(_original_layout(found.segments))

    @cached_property
    def _at_path(self) -> list[Elf]:
        if self._contents or self._name == VDSO:
            try:
                return [Elf(self._contents, self._name)]
            except FormatError:
                return own_vdso() if self._name == VDSO else []
        return [elf for path in self._paths if (elf := self._open(self._root + path))]

    def _first(self, wanted: Callable[[Elf], bool]) -> Elf | None:
        return next(filter(wanted, self._candidates()), None)

    def _candidates(self) -> Iterator[Elf]:
        build_id = self._build_id
        if not build_id:
            binary = self._without_build_id
            if binary is None:
                return
            yield binary
            build_id = binary.build_id
            if not build_id:
                yield from self._linked_by_checksum(binary)
                return
        for elf in self._by_build_id(build_id):
            if elf and canonical_id(elf.build_id) == canonical_id(build_id):
                yield elf

    @cached_property
    def _without_build_id(self) -> Elf | None:
        name = os.path.basename(self._name)
        named = [self._open(path) for path in self._given if os.path.basename(path) == name]
        if not self._checksum:
            return next(filter(None, named), None) or next(filter(self._suits, self._at_path), None)
        others = [f"{cache_folder(self._checksum)}/elf"]
        others += [f"{self._root}/{name}"] if self._root else []
        found = *map(self._open, self._given), *self._at_path, *map(self._open, others)
        # A debug file has no code to check, so there the user's word has to do.
        debug_files = [elf for elf in named if elf and not has_code(elf)]
        return next(
            iter(debug_files + [e for e in found if e and checksum(e) == self._checksum]), None
        )

    def _suits(self, elf: Elf) -> bool:
        if self._stamp is None or self._name == VDSO:
            return True
        from brstack.symbols.stamps import may_be_recorded

        return may_be_recorded(elf, self._stamp)

    def _by_build_id(self, build_id: bytes) -> Iterator[Elf | None]:
        yield from map(self._open, self._given)
        yield from self._at_path
        for elf in self._at_path:
            yield from map(self._open, self._link_targets(elf))
            build_id = elf.build_id if elf.build_id.startswith(build_id) else build_id
        cached = cache_folder(build_id)
        paths = [f"{cached}/elf", f"{cached}/debug", f"{cached}/vdso", cached]
        for root in dict.fromkeys((self._root + _DEBUG_ROOT, _DEBUG_ROOT)):
            paths += [f"{root}/{_by_id(build_id)}{suffix}" for suffix in (".debug", "")]
            paths += [root + path + suffix for path in self._paths for suffix in (".debug", "")]
        if self._root:
            paths += [f"{self._root}/{os.path.basename(path)}" for path in self._paths]
        yield from map(self._open, paths)

    def _link_targets(self, binary: Elf) -> list[str]:
        link = binary.section(".gnu_debuglink")
        if link is None:
            return []
        name = os.path.basename(os.fsdecode(string_at(binary.contents(link), 0)))
        folder = os.path.dirname(binary.name)
        mirror = self._root + _DEBUG_ROOT + folder.removeprefix(self._root)
        return [f"{folder}/{name}", f"{folder}/.debug/{name}", f"{mirror}/{name}"]

    def _linked_by_checksum(self, binary: Elf) -> Iterator[Elf]:
        import zlib

        link = binary.section(".gnu_debuglink")
        for elf in filter(None, map(self._open, self._link_targets(binary))):
            checksum = 0
            for at in range(0, elf.size, _CHECKSUM_STEP):
                checksum = zlib.crc32(elf.read(at, _CHECKSUM_STEP), checksum)
            stored = checksum.to_bytes(4, "little" if binary.order == "<" else "big")
            if link and binary.contents(link).endswith(stored):
                yield elf

    def _download(self, kind: str) -> Elf | None:
        if not os.environ.get("DEBUGINFOD_URLS", "").strip():
            return None
        from brstack.symbols.debuginfod import download

        local = self._first(bool)
        build_id = local.build_id if local else self._build_id
        path = download(build_id, kind) if build_id else None
        return self._open(path) if path else None

    def _warn_of_other_build(self) -> Elf | None:
        for other in self._at_path[:1]:
            if self._checksum:
                warn(
                    f"not using {other.name!r}, whose code is not what was recorded: "
                    "give that build with --binary or --symfs"
                )
            if not self._build_id:
                break
            found = f"build id {other.build_id.hex()}" if other.build_id else "no build id"
            warn(
                f"not using {other.name!r}, which has {found}: the recording wants "
                f"{self._build_id.hex()}; give that build with --binary or --symfs"
            )
        return None


def _original_layout(segments: tuple[Segment, ...]) -> Iterator[Segment]:
    """A debug file's segments with the binary's offsets, which linkers pack as closely as fits."""
    end = 0
    for segment in segments:
        offset = end + (segment.address - end) % max(segment.alignment, 1)
        yield segment._replace(offset=offset, file_size=segment.memory_size)
        end = offset + segment.memory_size


@cache
def own_vdso() -> list[Elf]:
    try:
        with open("/proc/self/maps", "rb") as maps, open("/proc/self/mem", "rb", 0) as memory:
            for line in maps:
                if line.endswith(b" [vdso]\n"):
                    start, end = (int(number, 16) for number in line.split()[0].split(b"-"))
                    return [Elf(os.pread(memory.fileno(), end - start, start), VDSO)]
    except OSError:
        pass
    return []

"""The text of source lines. A binary's debug information may name any path, so few are read."""

import os
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from brstack.model.errors import FormatError, UsageError, warn
from brstack.symbols.elf import open_regular
from brstack.util.text import printable

_SUFFIXES = (
    ".c .h .cc .cp .cpp .cxx .c++ .cppm .hh .hpp .hxx .h++ .inc .inl .ipp .tcc .tpp .def .cu .cuh"
    " .m .mm .s .asm .rs .go .zig .d .swift .nim .ml .hs .adb .ads .pas .f .for .f90 .f95 .f03"
    " .f08 .y .yy .l .ll .pyx .pxd .pxi"
)
# The C++ library's headers have no suffix.
_HEADERS = "/usr/include"
_SYSTEM = ("/usr/lib", "/lib")
_ABSENT = "no source for {}: give its folder with --source"
_LARGEST_FILE = 32 << 20
_LONGEST_LINE = 300
_LISTED = 3


class SourceFiles:
    """Finds and reads the source files that `annotate` shows.

    A file is looked for under each of `folders`, by the longest tail of its path, and then at the
    path itself. If `confined`, it must lie in one of them, the current folder or /usr/include.
    """

    def __init__(self, folders: Sequence[str] = (), confined: bool = False) -> None:
        for folder in folders:
            if not os.path.isdir(folder):
                raise UsageError(f"--source {folder!r} is not a folder")
        self._folders, self._is_confined = folders, confined
        self._roots = list(map(os.path.realpath, (*folders, ".", _HEADERS) if confined else "/"))
        self._files: dict[str, list[bytes]] = {}
        self._problems: dict[str, list[str]] = {}

    def line(self, path: str, number: int, binary: str) -> str | None:
        """None if the file is not at hand. `binary` is the file that was built from it."""
        if path not in self._files:
            self._files[path] = self._read(path, binary)
        lines = self._files[path]
        if not 0 < number <= len(lines):
            return None
        text = lines[number - 1][:_LONGEST_LINE].decode("utf-8-sig", "replace")
        return printable(text.expandtabs(4).rstrip())

    def warn(self) -> None:
        for problem, paths in self._problems.items():
            more = f" and {len(paths) - _LISTED} more" if len(paths) > _LISTED else ""
            warn(problem.format(", ".join(paths[:_LISTED]) + more))

    def _read(self, path: str, binary: str) -> list[bytes]:
        problem = _ABSENT
        for place in filter(os.path.isfile, self._places(path)):
            real = PurePath(os.path.realpath(place))
            if real.suffix.lower() not in _SUFFIXES.split() and not real.is_relative_to(_HEADERS):
                problem = "not showing {}: that is not the name of a source file"
            elif not any(map(real.is_relative_to, self._roots)):
                problem = "left out {}, outside the current folder: allow its folder with --source"
            elif lines := _lines(real):
                if place == path and _is_newer(path, binary) and not path.startswith(_HEADERS):
                    self._note("{} changed after the binary was built, so lines may be off", path)
                return lines
        # Few people have the source of the system's own libraries, or miss it on a page.
        if not (problem == _ABSENT and self._is_confined and binary.startswith(_SYSTEM)):
            self._note(problem, path)
        return []

    def _places(self, path: str) -> Iterator[str]:
        parts = os.path.normpath(f"/{path}").strip("/").split("/")
        for first in range(len(parts)):
            yield from (os.path.join(folder, *parts[first:]) for folder in self._folders)
        yield path

    def _note(self, problem: str, path: str) -> None:
        self._problems.setdefault(problem, []).append(path)


def _lines(path: PurePath) -> list[bytes]:
    try:
        with open_regular(path) as file:
            return file.read(_LARGEST_FILE).splitlines()
    except (OSError, FormatError):
        return []


def _is_newer(source: str, binary: str) -> bool:
    return os.path.isfile(binary) and os.path.getmtime(source) > os.path.getmtime(binary)

"""Finds the shared libraries that a program's loader will want."""

import glob
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from brstack.engines.emulator.program import Program, inside, loader_of
from brstack.engines.emulator.targets import target_of
from brstack.model.errors import FormatError
from brstack.symbols import elf
from brstack.symbols.elf import Elf

_NEEDED, _STRTAB, _STRSZ, _RPATH, _RUNPATH = 1, 5, 10, 15, 29
# glibc loads this by itself, to unwind a thread that ends early.
_UNWINDER = "libgcc_s.so.1"


class Library(NamedTuple):
    """A shared library that a program needs.

    `path` is where the loader looks, and `file` where the host has it.
    """

    path: str
    file: str


class Libraries:
    """Looks for the libraries that programs need, and those that they need in turn.

    `found` is by the name that was asked for. `missing` gives who asked.
    """

    def __init__(self, program: Program) -> None:
        self.found: dict[str, Library] = {}
        self.missing: dict[str, str] = {}
        self._target, self._root = program.target, program.sysroot
        triplet = program.target.triplet
        usual = (f"/lib/{triplet}", "/lib64", "/lib")
        self.system_folders = [
            *self._configured("/etc/ld.so.conf"),
            *(prefix + folder for folder in usual for prefix in ("", "/usr")),
        ]

    def add(self, file: str) -> None:
        """Takes any file, and passes over all but this processor's programs and libraries."""
        if self._fits(file):
            self._add_needs(Library(os.path.realpath(file), file), [])

    @property
    def complaint(self) -> str:
        name, user = next(iter(self.missing.items()))
        return (
            f"{name}, which {user} needs, was not found: give --sysroot the folder that holds the "
            f"program's libraries, or install Debian's package of it for {self._target.debian}"
        )

    def _add_needs(self, user: Library, inherited: list[str]) -> None:
        with Elf.open(user.file) as image:
            loader, table = loader_of(image), _dynamic_strings(image)
        origin = os.path.dirname(user.path)
        rpath, runpath = (
            _folder_list(":".join(table.get(tag, ())), origin) for tag in (_RPATH, _RUNPATH)
        )
        inherited = rpath + inherited
        folders = [
            *([] if runpath else inherited),
            *_folder_list(os.environ.get("LD_LIBRARY_PATH", ""), origin),
            *runpath,
            *self.system_folders,
        ]
        implied = [loader, _UNWINDER] if loader else []
        for name in (*implied, *table.get(_NEEDED, ())):
            if name in self.found:
                continue
            paths = [name] if "/" in name else [f"{folder}/{name}" for folder in folders]
            if library := next(self._candidates(paths), None):
                self.found[name] = library
                self._add_needs(library, inherited)
            elif name in table.get(_NEEDED, ()) and name != os.path.basename(loader):
                self.missing[name] = user.file

    def _candidates(self, paths: list[str]) -> Iterator[Library]:
        for path in paths:
            path = os.path.join(os.getcwd(), path)
            for file in dict.fromkeys((inside(self._root, path), path)):
                if self._fits(file):
                    yield Library(path, file)

    def _fits(self, file: str) -> bool:
        with suppress(OSError, FormatError), Elf.open(file) as image:
            return target_of(image) == self._target
        return False

    def _configured(self, path: str) -> Iterator[str]:
        with suppress(OSError), open(inside(self._root, path), "rb") as file:
            for words in (os.fsdecode(line).partition("#")[0].split() for line in file):
                if words[:1] == ["include"] and len(words) > 1:
                    pattern = glob.escape(self._root) + os.path.join("/etc", words[1])
                    for included in sorted(glob.glob(pattern)):
                        yield from self._configured(included.removeprefix(self._root))
                else:
                    yield from words[:1]


def _folder_list(text: str, origin: str) -> list[str]:
    text = text.replace("${ORIGIN}", origin).replace("$ORIGIN", origin)
    return [folder for folder in text.split(":") if folder]


def _dynamic_strings(image: Elf) -> dict[int, list[str]]:
    data = image.segment_contents(elf.PT_DYNAMIC)
    entries = list(struct.iter_unpack(f"{image.order}2Q", data[: len(data) // 16 * 16]))
    values = dict(entries)
    strings = image.read_at(values.get(_STRTAB, 0), values.get(_STRSZ, 0))
    table: dict[int, list[str]] = {}
    for tag, value in entries:
        if tag in (_NEEDED, _RPATH, _RUNPATH):
            table.setdefault(tag, []).append(os.fsdecode(elf.string_at(strings, value)))
    return table

"""Works out what a command runs: which ELF file, for which processor, with which loader."""

import os
import shutil
from typing import NamedTuple

from brstack.arch.processors import EM_386, EM_ARM, Processor
from brstack.engines.emulator.targets import TARGETS, target_of
from brstack.model.errors import CommandError, FormatError, UnsupportedError, UsageError
from brstack.symbols import elf
from brstack.symbols.elf import Elf

# The 32-bit programs that a 64-bit processor also runs.
_ALSO_RUNS = {"x86_64": EM_386, "aarch64": EM_ARM}
_MOST_INTERPRETERS = 4
_MOST_LINKS = 40


class Program(NamedTuple):
    """A command, resolved to the files that run and the processor that they are for.

    `files` starts with the command's own, and ends with the ELF file that interprets it.

    Their paths are the host's. `sysroot` is empty if the host's libraries serve.
    """

    files: tuple[str, ...]
    arguments: tuple[str, ...]
    target: Processor
    sysroot: str


def is_foreign(command: tuple[str, ...]) -> bool:
    """Whether the command names a program for another processor than this machine's."""
    host = os.uname().machine
    try:
        with Elf.open(_locate(command[0], "")) as image:
            found = target_of(image)
            if found or host not in TARGETS:
                return found is not None and found.machine != host
            return image.machine not in (TARGETS[host].elf_machine, _ALSO_RUNS.get(host))
    except (OSError, FormatError, CommandError):
        return False


def find_program(command: tuple[str, ...], sysroot: str | None) -> Program:
    if sysroot and not os.path.isdir(sysroot):
        raise UsageError(f"--sysroot {sysroot} is not a folder")
    root = os.path.abspath(sysroot).rstrip("/") if sysroot else ""
    files, arguments = [_locate(command[0], root)], command
    try:
        while line := _interpreter_line(files[-1]):
            if len(files) > _MOST_INTERPRETERS:
                raise FormatError("it has too many levels of interpreters")
            arguments = (*line, files[-1], *arguments[1:])
            files.append(_locate(line[0], root))
        with Elf.open(files[-1]) as image:
            target, loader = target_of(image), loader_of(image)
    except (OSError, FormatError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise CommandError(f"cannot run {command[0]}: {reason}", 126) from None
    if target is None:
        raise UnsupportedError(
            f"{files[-1]} is for a processor that the emulator engine does not know; "
            f"it runs 64-bit programs for {', '.join(TARGETS)}"
        )
    if loader:
        root = _root_with(loader, target, [root] if sysroot else _usual_roots(target))
    return Program(tuple(files), arguments, target, root)


def loader_of(image: Elf) -> str:
    return os.fsdecode(elf.string_at(image.segment_contents(elf.PT_INTERP), 0))


def inside(root: str, path: str) -> str:
    """The host's path for an absolute one in a sysroot, whose links may be absolute too."""
    done, left, links = "", path.split("/"), 0
    while left:
        name = left.pop(0)
        if name == "..":
            done = done.rpartition("/")[0]
        elif links < _MOST_LINKS and name and os.path.islink(f"{root}{done}/{name}"):
            link = os.readlink(f"{root}{done}/{name}")
            done, left, links = "" if link[0] == "/" else done, link.split("/") + left, links + 1
        elif name not in ("", "."):
            done += f"/{name}"
    return root + done


def _locate(name: str, root: str) -> str:
    """As a shell does, but a sysroot's programs come first."""
    folders = [""] if "/" in name else [f"{folder}/" for folder in os.get_exec_path()]
    for path in (folder + name for folder in folders if root):
        if path.startswith("/") and os.path.isfile(inside(root, path)):
            return inside(root, path)
    if found := shutil.which(name):
        return found
    if "/" in name and os.path.exists(name):
        raise CommandError(f"cannot run {name}: Permission denied", 126)
    raise CommandError(f"{name}: command not found")


def _interpreter_line(path: str) -> list[str]:
    with elf.open_regular(path) as file:
        line = file.readline(256)
    words = line[2:].strip().split(None, 1) if line.startswith(b"#!") else []
    return [os.fsdecode(word) for word in words]


def _usual_roots(target: Processor) -> list[str]:
    prefix = os.environ.get("QEMU_LD_PREFIX")
    return [*([os.path.abspath(prefix)] if prefix else ()), "", f"/usr/{target.triplet}"]


def _root_with(loader: str, target: Processor, roots: list[str]) -> str:
    for root in roots:
        if os.path.isfile(inside(root, os.path.abspath(loader))):
            return root
    where = f" in {roots[0] or '/'}" if len(roots) == 1 else ""
    raise CommandError(
        f"the program's loader {loader} was not found{where}: give --sysroot the folder that "
        f"holds its libraries, or install Debian's libc6-{target.debian}-cross and leave that out"
    )

"""perf's build-id cache, which keeps binaries and kernels' symbols after the originals have gone.

A build's files are in PATH/ID/, and `.build-id/I/D` links to that folder. perf reads them too.
"""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from brstack.model.errors import FormatError
from brstack.symbols.checksum import checksum
from brstack.symbols.elf import Elf, open_regular, read_regular

# Has a link to each file that brstack has copied, dated by its last use. Only those are removed.
_OURS = ".brstack"
_MOST_BYTES = 4 << 30
_LEAST_FREE = 1 << 30


def cache_root() -> str:
    return os.path.abspath(os.environ.get("PERF_BUILDID_DIR") or os.path.expanduser("~/.debug"))


def cached_kallsyms(build_id: bytes) -> bytes:
    return read_regular(f"{cache_root()}/[kernel.kallsyms]/{build_id.hex()}/kallsyms")


def cache_kallsyms(build_id: bytes, text: bytes) -> None:
    """Replaces nothing that is there. A cache that cannot be written is no loss."""
    with suppress(OSError):
        folder = _entry(cache_root(), "[kernel.kallsyms]", build_id)
        if not os.path.exists(f"{folder}/kallsyms"):
            _write(f"{folder}/kallsyms", lambda file: file.write(text))


def keep_of_kernel(root: str, name: str, build_id: bytes, contents: bytes) -> None:
    """For `[vdso]` or `[kernel.kallsyms]`. An earlier copy of the latter may lack some modules."""
    path = f"{_entry(root, name, build_id)}/{name.strip('[]').removeprefix('kernel.')}"
    if contents and contents != read_regular(path):
        _write(path, lambda file: file.write(contents))


def keep_binary(root: str, source: str, path: str, key: bytes) -> None:
    """Copies the file at `source`, which was mapped as `path`. `key` is its id or its checksum.

    Raises OSError, or FormatError if it is no longer that build.
    """
    key = key[:20]
    mark = f"{root}/{_OURS}/{key.hex()}"
    with open_regular(source) as original:
        size = os.fstat(original.fileno()).st_size
        # A larger file of the same build is one that has not been stripped.
        if _size_if_sound(f"{_link(root, key)}/elf", key) >= size:
            with suppress(FileNotFoundError):
                os.utime(mark, follow_symlinks=False)
            return

        def copy(file: BinaryIO) -> None:
            while (left := size - file.tell()) and os.sendfile(
                file.fileno(), original.fileno(), None, left
            ):
                file.seek(0, os.SEEK_END)
            if _size_if_sound(file.name, key) != size:
                raise FormatError(f"{path} has changed")

        _make_room(root, size)
        folder = _entry(root, path, key)
        _write(f"{folder}/elf", copy)
    _mark(folder, mark)


def derived_file(name: str, key: bytes, size: int, fill: Callable[[BinaryIO], object]) -> str:
    """The path of a file that is slow to make. `fill` writes it, if it is not there yet."""
    root = cache_root()
    folder, mark = f"{root}/{name}/{key.hex()}", f"{root}/{_OURS}/{key.hex()}"
    with suppress(FileNotFoundError):
        if os.stat(f"{folder}/elf").st_size == size:
            with suppress(OSError):
                os.utime(mark, follow_symlinks=False)
            return f"{folder}/elf"
    _make_room(root, size)
    _make_folder(folder)
    _write(f"{folder}/elf", fill)
    _mark(os.path.realpath(folder), mark)
    return f"{folder}/elf"


def _mark(folder: str, mark: str) -> None:
    with suppress(FileExistsError):
        os.symlink(os.path.relpath(folder, os.path.realpath(os.path.dirname(mark))), mark)


def _link(root: str, key: bytes) -> str:
    return f"{root}/.build-id/{key[:1].hex()}/{key[1:].hex()}"


def _size_if_sound(path: str, key: bytes) -> int:
    """0 if it is missing or another build, as perf's hard links are after a write."""
    with suppress(OSError, FormatError), Elf.open(path) as elf:
        if (elf.build_id[:20] or checksum(elf)) == key:
            return elf.size
    return 0


def _entry(root: str, path: str, key: bytes) -> str:
    """The build's folder, which is made if it has none under any path."""
    link = _link(root, key)
    if not os.path.isdir(link):
        folder = f"{os.path.normpath(f'/{path}').lstrip('/')}/{key.hex()}"
        _make_folder(f"{root}/{folder}")
        _make_folder(os.path.dirname(link))
        with suppress(FileNotFoundError):
            if os.path.islink(link) and not os.path.exists(link):
                os.unlink(link)
        with suppress(FileExistsError):
            os.symlink(f"../../{folder}", link)
    return os.path.realpath(link)


def _make_folder(path: str) -> None:
    """Under sudo, the home folder may be a user's, who could neither use nor remove root's."""
    if os.path.isdir(path):
        if os.geteuid() == 0 and os.stat(path).st_uid != 0:
            raise PermissionError(errno.EPERM, f"{path} is another user's")
        return
    _make_folder(os.path.dirname(path))
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)


def _write(path: str, fill: Callable[[BinaryIO], object]) -> None:
    """The file appears whole or not at all, and only its owner can read it."""
    draft = f"{os.path.dirname(path)}/.{os.urandom(6).hex()}"
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            fill(file)
        os.rename(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def _make_room(root: str, size: int) -> None:
    """Removes our least recently recorded copies, until this many more bytes fit."""
    _make_folder(f"{root}/{_OURS}")
    if size > _MOST_BYTES // 2:
        raise OSError(errno.EFBIG, f"it is over {_MOST_BYTES >> 31} GB")
    copies = []
    for mark in list(os.scandir(f"{root}/{_OURS}")):
        with suppress(OSError):
            used = mark.stat(follow_symlinks=False).st_mtime_ns
            copies.append((used, mark.name, os.stat(f"{mark.path}/elf").st_size))
    total = size + sum(each for _, _, each in copies)
    for _, name, each in sorted(copies):
        if total <= _MOST_BYTES:
            break
        total -= each
        with suppress(OSError, ValueError):
            _remove(root, bytes.fromhex(name))
    disk = os.statvfs(root)
    if disk.f_bavail * disk.f_frsize - size < min(_LEAST_FREE, disk.f_blocks * disk.f_frsize // 10):
        raise OSError(errno.ENOSPC, "its disk is nearly full")


def _remove(root: str, key: bytes) -> None:
    mark = f"{root}/{_OURS}/{key.hex()}"
    folder = os.path.realpath(mark)
    os.unlink(f"{folder}/elf")
    os.unlink(mark)
    os.removedirs(folder)  # fails if perf has files of its own there, and then its link stays
    os.unlink(_link(root, key))

"""Reaches a recorded process's files through its own view of the file system.

The process chooses its paths, and the recorder may be root. So no link of the process's making is
followed, and nothing is opened for reading until it is known to be the right regular file.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from brstack.model.errors import FormatError
from brstack.model.events import Mapping
from brstack.symbols.elf import Elf
from brstack.symbols.files import canonical_id

_Opener = Callable[[], int]


def path_of(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def beneath(folder: str, path: str) -> int:
    """An O_PATH descriptor for a path that has no links, and so cannot leave the folder."""
    descriptor = os.open(folder, os.O_PATH)
    for name in filter(None, path.split("/")):
        parent = descriptor
        try:
            if name == "..":
                raise FileNotFoundError
            descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor


@contextmanager
def mapped_file(mapping: Mapping, *, may_look_here: bool = False) -> Iterator[str]:
    """A path, good inside the `with`, to the very file that is mapped. Raises FileNotFoundError.

    A process that has ended has no view. `may_look_here` lets the recorder's own stand for it.
    """
    for opener, is_outside in _places(mapping, may_look_here or os.geteuid() != 0):
        try:
            descriptor = opener()
        except OSError:
            continue
        try:
            if _is_mapped(descriptor, mapping, is_outside):
                yield path_of(descriptor)
                return
        finally:
            os.close(descriptor)
    raise FileNotFoundError


def _places(mapping: Mapping, may_look_here: bool) -> Iterator[tuple[_Opener, bool]]:
    """Each way to open the file, and whether it may lead out of the process's root."""
    process, path = f"/proc/{mapping.pid}", mapping.path
    area = f"{mapping.start:x}-{mapping.start + mapping.size:x}"
    # This reaches even a deleted file, but takes privilege.
    yield partial(os.open, f"{process}/map_files/{area}", os.O_PATH), False
    yield partial(os.open, path, os.O_PATH), True
    try:
        root = os.readlink(f"{process}/root")
    except OSError:
        if may_look_here:
            yield partial(beneath, "/", path), False
        return
    # For a chroot, /proc gives paths from our root, and perf's events from the process's.
    for inner in dict.fromkeys((path.removeprefix(f"{root}/"), path)):
        yield partial(beneath, f"{process}/root", inner), False
    yield partial(os.open, f"{process}/exe", os.O_PATH), False
    with suppress(OSError):
        for number in os.listdir(f"{process}/fd") if path.endswith(" (deleted)") else ():
            with suppress(OSError):
                if os.readlink(f"{process}/fd/{number}") == path:
                    yield partial(os.open, f"{process}/fd/{number}", os.O_PATH), True


def _is_mapped(descriptor: int, mapping: Mapping, is_outside: bool) -> bool:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        return False
    if mapping.inode:
        # btrfs and overlayfs give stat another device, so inside the root the inode has to do.
        is_on_device = status.st_dev == os.makedev(mapping.major, mapping.minor)
        return status.st_ino == mapping.inode and (is_on_device or not is_outside)
    # The kernel can give a build id in place of the inode.
    if is_outside or not mapping.build_id:
        return False
    try:
        with Elf.open(path_of(descriptor)) as elf:
            return canonical_id(elf.build_id) == canonical_id(mapping.build_id)
    except (OSError, FormatError):
        return False

"""Checks a file against a recording that has neither its build id nor its checksum."""

import fcntl
import os
import struct
from contextlib import suppress

from brstack.model.binary import Stamp
from brstack.model.errors import FormatError, warn
from brstack.symbols.elf import Elf, open_regular

_LARGEST_PAGE = 1 << 16
# FS_IOC_GETVERSION. POWER has another bit for an ioctl that reads.
_GET_GENERATION = (0x4008 if os.uname().machine.startswith("ppc") else 0x8008) << 16 | 0x7601


def may_be_recorded(elf: Elf, stamp: Stamp) -> bool:
    """Warns if the file is refused, and also if it is taken with no proof."""
    try:
        with open_regular(elf.name) as file:
            status, generation = os.fstat(file.fileno()), _generation(file.fileno())
    except (OSError, FormatError):
        return False
    is_same = status.st_ino == stamp.inode and (
        not generation or stamp.generation in (0, generation)
    )
    if not _fits(elf, stamp):
        flaw = "its code does not lie where the recorded file's did"
    elif stamp.is_local and stamp.inode and not is_same:
        flaw = "another file had that path when it was recorded"
    elif is_same and 0 < stamp.recorded_by < status.st_mtime_ns:
        flaw = "it has been written to since it was recorded"
    elif is_same:
        return True
    else:
        warn(
            f"cannot check that {elf.name!r} is the file that was recorded, since the recording "
            "has no build id for it: if it is, say so with --binary or --symfs"
        )
        return True
    warn(f"not using {elf.name!r}: {flaw}; give that build with --binary or --symfs")
    return False


def _fits(elf: Elf, stamp: Stamp) -> bool:
    """Whether the mapping holds some of the file's code, and no more than the file could fill."""
    if not stamp.size or not elf.segments:
        return True
    end, code = stamp.offset + stamp.size, [each for each in elf.segments if each.executable]
    # A loader may map the whole image at once, and then replace parts of it.
    whole = max(each.address + each.memory_size for each in elf.segments) - elf.segments[0].address
    return stamp.size < whole + 2 * _LARGEST_PAGE and any(
        each.offset < end and stamp.offset < each.offset + each.memory_size for each in code
    )


def _generation(descriptor: int) -> int:
    """Tells apart the files that have had one inode number. 0 if the file system does not say."""
    with suppress(OSError):
        return int(struct.unpack_from("I", fcntl.ioctl(descriptor, _GET_GENERATION, bytes(8)))[0])
    return 0

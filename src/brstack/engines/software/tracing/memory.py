"""A traced process's memory, and its files under /proc."""

import errno
import mmap
import os
import resource
import struct
from contextlib import suppress

# Descriptors that stay open must leave so many for those that are needed for a moment.
_SPARE_DESCRIPTORS = 24
# In the top byte of a pagemap entry: pages that are absent, or still the file's own.
_UNTOUCHED = bytes(byte for byte in range(256) if byte & 0x20 or not byte & 0xC0)
_ABSENT = bytes(range(0x80))


def check_descriptor(descriptor: int) -> None:
    """Raises if too few are left to keep this one. The kernel hands out the lowest that is free."""
    if descriptor + _SPARE_DESCRIPTORS >= resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


class ProcFile:
    """A file that is read often enough to keep open."""

    def __init__(self, tid: int, name: str, flags: int = os.O_RDONLY) -> None:
        self.descriptor = -1
        self.descriptor = os.open(f"/proc/{tid}/{name}", flags)

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)

    def read(self, offset: int = 0, size: int = 4096) -> bytes:
        return os.pread(self.descriptor, size, offset)


class Memory(ProcFile):
    def __init__(self, tid: int) -> None:
        super().__init__(tid, "mem", os.O_RDWR)
        self._pagemap: ProcFile | None = None

    def read(self, offset: int = 0, size: int = 4096) -> bytes:
        """As much as is mapped, which may be nothing."""
        try:
            return super().read(offset, size)
        except (OSError, OverflowError):
            return b""

    @property
    def is_alive(self) -> bool:
        """Reading an address that is not mapped fails, unless nothing at all is left."""
        try:
            return bool(os.pread(self.descriptor, 1, 0))
        except OSError:
            return True

    def words(self, address: int, count: int) -> tuple[int, ...]:
        """Those that are not mapped read as 0."""
        return struct.unpack(f"{count}Q", self.read(address, 8 * count).ljust(8 * count, b"\0"))

    def has_own_pages(self, tid: int, start: int, end: int) -> bool:
        """A page of a file that has been written to is no longer the file's."""
        return bool(self._page_flags(tid, start, end).translate(None, _UNTOUCHED))

    def present_pages(self, tid: int, start: int, end: int) -> int:
        return len(self._page_flags(tid, start, end).translate(None, _ABSENT))

    def _page_flags(self, tid: int, start: int, end: int) -> bytes:
        self._pagemap = self._pagemap or ProcFile(tid, "pagemap")
        first, last = start // mmap.PAGESIZE, -(-end // mmap.PAGESIZE)
        return self._pagemap.read(8 * first, 8 * (last - first))[7::8]

    def write(self, address: int, data: bytes) -> None:
        """Writes even to code, of which the process then has a private copy."""
        os.pwrite(self.descriptor, data, address)

    def write_word(self, address: int, value: int) -> None:
        """Does nothing if the address is not mapped."""
        with suppress(OSError, OverflowError):
            self.write(address, value.to_bytes(8, "little"))
